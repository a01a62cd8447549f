import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from compro_cli.engine.repetition import PRESENCE_PENALTY, compute_ngram_ban_mask, compute_presence_penalty
from compro_cli.engine.vocabulary import Vocabulary
from tests.engine.reference_rules import ends_with_repetition


@given(st.lists(st.integers(0, 2), max_size=12))
def test_ngram_ban_mask_matches_reference(token_ids):
    actual = compute_ngram_ban_mask(np.array([[token_ids]], np.int64), np.array([[[0, 1, 2]]]), 4)
    assert actual.ravel().tolist() == [ends_with_repetition([*token_ids, token_id]) for token_id in range(3)]


def test_presence_penalty_applies_only_to_repeated_content_words():
    vocabulary = Vocabulary([" a", " fence", "s", " gate", " Fences"])
    actual = compute_presence_penalty(np.array([[[0, 1, 2]]]), np.array([[[0, 1, 2, 3, 4]]]), vocabulary)
    assert actual.ravel().tolist() == [0, PRESENCE_PENALTY, 0, 0, PRESENCE_PENALTY]
