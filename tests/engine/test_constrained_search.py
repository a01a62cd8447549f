"""The constraints must hold for any model, so these tests use the one-layer GPT-2, whose captions are nearly random."""

import random
import re

import pyarrow as pa
import pytest

from compro_cli.api import Model, Search
from compro_cli.jobs.demo import DEMO_FEATURES_PATH
from compro_cli.text.words import FUNCTION_WORDS, count_words

NAMES = [
    "dog",
    "dog",
    "ocelot",
    "Eileen Collins",
    "café",
    "R2-D2",
    "bottle of wine",
    "東京",
    "C++",
    "AT&T",
    "🐕",
    "The Who",
]
PREFIXES = ["A photo of", "There is", "alt: a", "Look, the  dog", "¡Olé!"]
BANNED_WORDS = ["man", "cat", "and", "table", "a white", "with", "Black"]


@pytest.fixture(scope="module")
def caption_rows(one_layer_bundle):
    model = Model(one_layer_bundle, device="cpu")

    def run_caption(rows, **search_options):
        controls = pa.Table.from_struct_array(pa.array([{"image_id": "photographer"} | row for row in rows]))
        return model.caption(DEMO_FEATURES_PATH, controls, search=Search(**search_options)).to_pylist()

    return run_caption


def sample_satisfiable_row(rng):
    names = rng.sample(NAMES, rng.randint(0, 3))
    prefix = rng.choice([None, rng.choice(PREFIXES)])
    required_text = " ".join([prefix or "", *names])
    free_words = rng.randint(0 if count_words(" ".join(names)) else 1, 5)
    max_words = count_words(required_text) + free_words
    return {
        "regions": [[index] for index in range(len(names))],
        "mention": names,
        "prefix": prefix,
        "banned_words": rng.sample(BANNED_WORDS, rng.randint(0, 3)),
        "min_words": rng.randint(1, max_words),
        "max_words": max_words,
        "max_chars": rng.choice([None, len(required_text) + free_words * rng.randint(4, 7)]),
    }


@pytest.mark.parametrize(("seed", "beam_count"), [(0, 5), (1, 1)])
def test_captions_satisfy_random_combinations_of_constraints(caption_rows, seed, beam_count):
    rng = random.Random(seed)
    for row in caption_rows([sample_satisfiable_row(rng) for _ in range(40)], beams=beam_count):
        assert row["error"] is None, row
        caption = row["caption"]
        name_patterns = [rf"(?<!\w){re.escape(name)}(e?s)?(?!\w)" for name in row["mention"]]
        assert re.search(".*".join(name_patterns), caption, re.IGNORECASE), row
        assert caption.startswith(row["prefix"] or "")
        assert not any(re.search(rf"\b{word}\b", caption, re.IGNORECASE) for word in row["banned_words"]), row
        assert row["min_words"] <= count_words(caption) <= row["max_words"], row
        assert row["n_chars"] == len(caption) <= (row["max_chars"] or len(caption)), row
        assert caption.split()[-1] not in FUNCTION_WORDS
        assert row["compliant"], row


def test_constrained_row_does_not_change_other_rows(caption_rows):
    plain_row = {"max_words": 6}
    (expected,) = caption_rows([plain_row])
    actual, _ = caption_rows([plain_row, {"regions": [1], "mention": ["ocelot"], "max_words": 6}])
    assert actual["caption"] == expected["caption"]


def test_num_captions_writes_distinct_ranked_rows(caption_rows):
    rows = [{"max_words": 5}, {"image_id": "missing"}, {"regions": [1], "mention": ["okapi"], "max_words": 5}]
    results = caption_rows(rows, num_captions=3, beams=2)
    assert [(row["row"], row["rank"]) for row in results] == [(0, 0), (0, 1), (0, 2), (1, None), (2, 0), (2, 1), (2, 2)]
    assert len({row["caption"] for row in results}) == len(results)
    assert all(row["regions_ok"] for row in results[4:])


def test_no_enforce_reports_missed_constraints(caption_rows):
    (row,) = caption_rows([{"prefix": "Zanzibar", "max_words": 4}], enforce=False)
    assert (row["wording_ok"], row["compliant"]) == (False, False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"regions": [0, 1, 2, 3], "mention": list("wxyz"), "max_words": 3},
            "4 words are required, but max_words is 3",
        ),
        ({"regions": [1], "mention": ["hot dogs"], "banned_words": ["Dog"]}, "but banned_words has 'Dog'"),
        ({"prefix": "A cat", "banned_words": "dog, cat"}, "prefix has 'A cat', but banned_words has 'cat'"),
        ({"prefix": "A photo of", "max_words": 3}, "leaves no room"),
        ({"prefix": "A photograph", "max_chars": 5}, "at least 12 characters are required, but max_chars is 5"),
        ({"min_words": 10, "max_chars": 20}, "min_words 10: at least 29 characters"),
        ({"prefix": "x" * 300}, "300 bytes"),
        ({"min_words": 50}, "longest length range ends at 25 words"),
    ],
)
def test_conflicting_controls_are_row_errors(caption_rows, row, message):
    assert message in caption_rows([row])[0]["error"]
