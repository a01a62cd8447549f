from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compro_cli.signals.grounding import align_phrases_to_sets
from compro_cli.text.phrases import find_noun_phrases

CAPTION = "A tall man rakes a pile of leaves near two dogs"


@pytest.mark.parametrize(
    ("set_by_word", "expected"),
    [
        ({"man": 0, "pile": 1, "leaves": 1, "dogs": 2}, {0: "A tall man", 1: "a pile of leaves", 2: "two dogs"}),
        ({"man": 0, "dogs": 2}, {0: "A tall man", 2: "two dogs"}),
        ({"leaves": 1}, {1: "leaves"}),
        ({}, {}),
    ],
)
def test_align_phrases_to_sets(set_by_word, expected):
    logits = np.array([[3 if set_by_word.get(word) == index else -3 for index in range(3)] for word in CAPTION.split()])
    spans = align_phrases_to_sets(CAPTION, logits)
    assert {span.set_index: CAPTION[span.start : span.end] for span in spans} == expected


@given(st.integers(0, 999), st.integers(1, 5))
def test_spans_are_ordered_whole_phrases_for_any_logits(seed, set_count):
    logits = np.random.default_rng(seed).standard_normal((len(CAPTION.split()), set_count))
    spans = align_phrases_to_sets(CAPTION, logits)
    starts, ends = zip(*find_noun_phrases(CAPTION), strict=True)
    assert all(span.start in starts and span.end in ends for span in spans)
    assert all(first.set_index < second.set_index and first.end < second.start for first, second in pairwise(spans))
