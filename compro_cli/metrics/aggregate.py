"""Corpus-level accuracy metrics on the scales that papers report: NW and IoU unscaled, the others multiplied by 100."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from compro_cli.metrics.java import TokenizedItem, compute_meteor, compute_spice
from compro_cli.metrics.ngram import BleuScorer, CiderScorer, compute_rouge_l
from compro_cli.metrics.nouns import compute_needleman_wunsch, compute_noun_agreement, compute_soft_iou
from compro_cli.metrics.tokenizer import Tokens, tokenize_caption
from compro_cli.progress import create_progress_bar
from compro_cli.text.vectors import WordVectors

ACCURACY_METRICS = ("bleu4", "rouge_l", "cider", "meteor", "spice", "nw", "iou")
_JAVA_METRICS = {"meteor": compute_meteor, "spice": compute_spice}


@dataclass(frozen=True, slots=True)
class EvaluationItem:
    caption: str
    references: Sequence[str]


def compute_accuracy_metrics(
    items: Sequence[EvaluationItem],
    vectors: WordVectors,
    java_metrics: Collection[str] = (),
    is_tokenized: bool = False,
) -> dict[str, float]:
    """Return {metric name: score} for the non-empty corpus `items`.

    METEOR and SPICE are computed only if `java_metrics` names them. `vectors` serve NW and IoU. If `is_tokenized`, the
    texts are split on whitespace and not normalized.
    """
    tokenize = _split_on_whitespace if is_tokenized else tokenize_caption

    # Tokens are recomputed for each pass, so that those of the whole corpus are not held in memory.
    def tokenize_item(item: EvaluationItem) -> TokenizedItem:
        return tokenize(item.caption), list(map(tokenize, item.references))

    bleu_scorer = BleuScorer()
    cider_scorer = CiderScorer(list(map(tokenize, item.references)) for item in items)
    totals = dict.fromkeys(("rouge_l", "cider", "nw", "iou"), 0.0)
    with create_progress_bar("scoring", "captions", len(items)) as progress_bar:
        for item in items:
            hypothesis, references = tokenize_item(item)
            bleu_scorer.add_caption(hypothesis, references)
            totals["rouge_l"] += 100 * compute_rouge_l(hypothesis, references)
            totals["cider"] += 100 * cider_scorer.score_caption(hypothesis, references)
            totals["nw"] += compute_noun_agreement(compute_needleman_wunsch, item.caption, item.references, vectors)
            totals["iou"] += compute_noun_agreement(compute_soft_iou, item.caption, item.references, vectors)
            progress_bar.update()
    scores = {name: total / len(items) for name, total in totals.items()}
    scores["bleu4"] = 100 * bleu_scorer.compute_score()
    for name in java_metrics:
        scores[name] = 100 * _JAVA_METRICS[name](list(map(tokenize_item, items)))
    return scores


def _split_on_whitespace(text: str) -> Tokens:
    return tuple(text.split())
