import random

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from compro_cli.metrics.aggregate import EvaluationItem, compute_accuracy_metrics
from compro_cli.text.vectors import WordVectors

VOCABULARY = ["a", "dog", "cat", "runs", "on", "the", "grass"]


def sample_caption(rng):
    return " ".join(rng.choices(VOCABULARY, k=rng.randint(1, 14)))


@pytest.mark.parametrize("seed", range(3))
def test_ngram_metrics_match_pycocoevalcap(seed):
    rng = random.Random(seed)
    items = [
        EvaluationItem(sample_caption(rng), [sample_caption(rng) for _ in range(rng.randint(1, 4))]) for _ in range(60)
    ]
    references = {index: item.references for index, item in enumerate(items)}
    hypotheses = {index: [item.caption] for index, item in enumerate(items)}
    expected = {
        "bleu4": Bleu().compute_score(references, hypotheses, verbose=0)[0][3],
        "rouge_l": Rouge().compute_score(references, hypotheses)[0],
        "cider": Cider().compute_score(references, hypotheses)[0],
    }
    scores = compute_accuracy_metrics(items, WordVectors.load_packaged())
    assert {name: scores[name] / 100 for name in expected} == pytest.approx(expected, abs=1e-7)
