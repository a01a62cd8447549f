"""The length rules: the token types that a beam may generate next, and its EOS score, given its word count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from compro_cli.engine.params import LengthRule, Search
from compro_cli.engine.row_arrays import RowArrays
from compro_cli.engine.vocabulary import WORD_START_TYPES, TokenType
from compro_cli.formats.manifests import LengthLevels
from compro_cli.signals.request import LengthControl

DEFAULT_MAX_WORDS = 30  # For a row without a length control.
MAX_WORD_TOKENS = 6  # Without this limit, a beam at max_words continues with hyphens: "red-and-white-and-blue-and-".


@dataclass(slots=True)
class WordCountState(RowArrays):
    """Each array has shape (rows, beams)."""

    word_counts: np.ndarray
    last_word_token_counts: np.ndarray
    last_token_types: np.ndarray

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        return cls(*np.zeros((3, row_count, 1), np.int64))

    def append_tokens(self, token_types: np.ndarray) -> "WordCountState":
        starts_word = token_types & WORD_START_TYPES > 0
        token_counts = np.where(starts_word, 1, self.last_word_token_counts + 1)
        return WordCountState(self.word_counts + starts_word, token_counts, token_types)


@dataclass(slots=True)
class LengthConstraints(RowArrays):
    """Each array has shape (rows, 1)."""

    rule: LengthRule
    decay: float
    min_words: np.ndarray
    max_words: np.ndarray
    target_words: np.ndarray  # The word count from which EOS is no longer decayed.

    @classmethod
    def from_controls(
        cls, controls: Sequence[LengthControl | None], levels: LengthLevels, search_params: Search
    ) -> Self:
        bounds = []
        for control in controls:
            if control is None or search_params.length_rule is LengthRule.OFF:
                bounds.append((1, DEFAULT_MAX_WORDS, 0))
                continue
            # max_words may be far above the prompted level, and decaying EOS up to it would force padded captions.
            _, level_max_words = levels.ranges[control.level_index]
            bounds.append((control.min_words, control.max_words, min(control.max_words, level_max_words)))
        return cls(search_params.length_rule, search_params.decay or levels.decay, *np.array(bounds).T[:, :, None])

    def estimate_token_count(self) -> int:
        """Return the tokens of the longest caption, if one of its words has several."""
        return int(self.max_words.max()) + 2

    def get_allowed_token_types(self, state: WordCountState) -> np.ndarray:
        """Return the TokenType flags that each beam may generate next, shape (rows, beams)."""
        can_start_word = state.word_counts < self.max_words
        is_window = self.rule is LengthRule.WINDOW
        can_start_function_word = state.word_counts + 1 < self.max_words if is_window else can_start_word
        can_extend_word = (state.word_counts > 0) & (state.last_word_token_counts < MAX_WORD_TOKENS)
        can_punctuate = can_extend_word & (state.last_token_types != TokenType.PUNCTUATION)
        can_hyphenate = can_punctuate & (state.last_word_token_counts + 1 < MAX_WORD_TOKENS)
        allowed_types = (
            can_start_word * TokenType.WORD_START
            + can_start_function_word * TokenType.FUNCTION_WORD
            + can_extend_word * TokenType.SUBWORD
            + can_hyphenate * TokenType.HYPHEN
            + (can_punctuate & can_start_word) * TokenType.PUNCTUATION
        )
        return np.where(state.last_token_types == TokenType.HYPHEN, TokenType.SUBWORD, allowed_types)

    def compute_eos_scores(self, state: WordCountState, eos_logprob: np.ndarray) -> np.ndarray:
        """Return `eos_logprob`, shape (rows, beams), after decay. It is -inf where a beam may not finish."""
        has_min_words = state.word_counts >= self.min_words
        missing_words = np.where(has_min_words, (self.target_words - state.word_counts).clip(0), 0)
        scores = eos_logprob + np.log(self.decay) * missing_words
        if self.rule is LengthRule.WINDOW:
            ends_phrase = state.last_token_types & (TokenType.WORD_START | TokenType.SUBWORD) > 0
            return np.where(has_min_words & ends_phrase, scores, -np.inf)
        scores = np.where(state.word_counts >= self.max_words, 0, scores)
        return np.where((state.word_counts > 0) & (state.last_token_types != TokenType.HYPHEN), scores, -np.inf)

    def is_truncated(self, state: WordCountState, eos_logprob: np.ndarray) -> np.ndarray:
        """Return whether each beam has max_words while the model's probability of continuing is above one half."""
        return (state.word_counts >= self.max_words) & (eos_logprob < np.log(0.5))
