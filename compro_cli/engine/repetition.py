"""The repetition rules of beam search.

`token_ids` has shape (rows, beams, steps). `candidate_ids` and every result have shape (rows, beams, top_k).
"""

import numpy as np

from compro_cli.engine.vocabulary import TokenType, Vocabulary

PRESENCE_PENALTY = 2.5  # A penalty rather than a ban, because "a black dog and a white dog" is correct.


def compute_ngram_ban_mask(token_ids: np.ndarray, candidate_ids: np.ndarray, ngram_size: int) -> np.ndarray:
    """Return whether each candidate would repeat an n-gram of `ngram_size`, or a shorter one consecutively."""
    is_banned = _repeats_earlier_ngram(token_ids, candidate_ids, ngram_size)
    for size in range(1, min(ngram_size, (token_ids.shape[2] + 3) // 2)):
        is_banned |= _repeats_preceding_ngram(token_ids, candidate_ids, size)
    return is_banned


def compute_presence_penalty(token_ids: np.ndarray, candidate_ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """Return the penalty of each candidate that starts a content word of which its beam already has a form."""
    is_present = (vocabulary.stem_ids[candidate_ids][..., None] == vocabulary.stem_ids[token_ids][:, :, None]).any(
        axis=3
    )
    return PRESENCE_PENALTY * (is_present & (vocabulary.token_types[candidate_ids] == TokenType.WORD_START))


def _repeats_preceding_ngram(token_ids: np.ndarray, candidate_ids: np.ndarray, size: int) -> np.ndarray:
    start = token_ids.shape[2] + 1 - size  # The first position of the n-gram that the candidate would complete.
    prefix_matches = (token_ids[:, :, start:] == token_ids[:, :, start - size : start - 1]).all(axis=2, keepdims=True)
    return prefix_matches & (candidate_ids == token_ids[:, :, start - 1, None])


def _repeats_earlier_ngram(token_ids: np.ndarray, candidate_ids: np.ndarray, size: int) -> np.ndarray:
    is_repeat = np.zeros(candidate_ids.shape, bool)
    if size > token_ids.shape[2]:
        return is_repeat
    ngrams = np.lib.stride_tricks.sliding_window_view(token_ids, size, axis=2)
    # (rows, beams, ngrams): whether the n-gram starts with the beam's last size - 1 tokens.
    prefix_matches = np.ones(ngrams.shape[:3], bool)
    for offset in range(1, size):
        prefix_matches &= ngrams[..., offset - 1] == ngrams[:, :, -1:, offset]
    rows, beams, starts = prefix_matches.nonzero()
    np.logical_or.at(is_repeat, (rows, beams), candidate_ids[rows, beams] == ngrams[rows, beams, starts, -1:])
    return is_repeat
