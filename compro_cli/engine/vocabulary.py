"""The tokens that a caption may contain, classified by their role in a word.

Only alphanumeric tokens and a few punctuation marks can be predicted: no newline, bracket, quotation mark or partial
UTF-8 sequence. Among those, exactly the tokens with a leading space start a word, so words are counted from token ids.
"""

import re
from collections.abc import Callable, Iterable
from enum import IntFlag
from functools import cached_property

import numpy as np

from compro_cli.text.tagging import TENSES
from compro_cli.text.verbs import guess_verb_tense
from compro_cli.text.words import FUNCTION_WORDS


class TokenType(IntFlag):
    WORD_START = 1
    FUNCTION_WORD = 2  # Starts a word that cannot end a phrase: " the", " with".
    SUBWORD = 4  # Continues a word.
    HYPHEN = 8  # Must be followed by a subword.
    PUNCTUATION = 16  # Ends a word, but cannot end a phrase.


WORD_START_TYPES = TokenType.WORD_START | TokenType.FUNCTION_WORD
_PUNCTUATION_TYPES = {"-": TokenType.HYPHEN, ",": TokenType.PUNCTUATION, "'s": TokenType.PUNCTUATION}


def classify_token(token: str) -> TokenType:
    """Return the type of `token`, or TokenType(0) if it may never be generated."""
    if token[:1] == " " and token[1:].isalnum():
        return TokenType.FUNCTION_WORD if token[1:].lower() in FUNCTION_WORDS else TokenType.WORD_START
    if token.isalnum() or re.fullmatch("'(t|re|m|ve|ll|d)", token):
        return TokenType.SUBWORD
    return _PUNCTUATION_TYPES.get(token, TokenType(0))


class Vocabulary:
    """The tokens that the decoder predicts. Every array is indexed by token id."""

    def __init__(self, tokens: list[str], token_ids: np.ndarray | None = None) -> None:
        """`tokens` is the text of every id, of which the decoder predicts `token_ids`, by default all."""
        self.tokens = tokens
        self._token_ids = np.arange(len(tokens)) if token_ids is None else token_ids
        self.is_predicted = self._map_tokens(lambda token: True, False)
        self.token_types = self._map_tokens(classify_token, 0)
        # Equal for the tokens that start forms of one content word, such as " Dog", " dog" and " dogs".
        stem_ids: dict[str, int] = {}
        self.stem_ids = self._map_tokens(lambda token: stem_ids.setdefault(_get_stem(token), len(stem_ids)), -1)

    def __len__(self) -> int:
        return len(self._token_ids)

    @cached_property
    def char_counts(self) -> np.ndarray:
        return self._map_tokens(len, 0)

    @cached_property
    def tense_indices(self) -> np.ndarray:
        """The index in TENSES of each token's verb form, or -1 for a token that is not a whole verb."""
        index_by_tense: dict[str | None, int] = {tense: index for index, tense in enumerate(TENSES)}
        return self._map_tokens(
            lambda token: index_by_tense.get(guess_verb_tense(token[1:]), -1) if token[0] == " " else -1, -1
        )

    def build_logit_bias_table(self) -> np.ndarray:
        """Return a table whose row `n` is 0 for the tokens with a type in TokenType(n), and -inf for the others."""
        is_allowed = np.arange(2 ** len(TokenType))[:, None] & self.token_types[self._token_ids]
        return np.where(is_allowed, np.float32(0), np.float32(-np.inf))

    def decode_tokens(self, token_ids: Iterable[int]) -> str:
        """Return the text of `token_ids`, with U+FFFD for a character whose bytes are incomplete."""
        text = "".join(map(self.tokens.__getitem__, token_ids))
        return text.encode(errors="surrogateescape").decode(errors="replace").strip()

    def _map_tokens(self, function: Callable[[str], int], default: int) -> np.ndarray:
        """Return `function` of each predicted token, and `default` for the others."""
        values = np.full(len(self.tokens), default)
        values[self._token_ids] = [function(self.tokens[token_id]) for token_id in self._token_ids.tolist()]
        return values


def _get_stem(token: str) -> str:
    word = token.lower()
    return word if word.endswith("ss") else word.removesuffix("s")
