"""The constraints of one row on the text of a partial caption: its prefix, names, banned words and length limits.

Text may be appended only if every pending name and the minimum length still fit afterwards, so no beam has to be
repaired at its end.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from compro_cli.engine.vocabulary import WORD_START_TYPES, TokenType, Vocabulary
from compro_cli.signals.constraints import MIN_CHARS_PER_WORD, summarize_required_text
from compro_cli.signals.request import TextConstraints
from compro_cli.text.names import compile_name_pattern, count_leading_names
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.text.words import count_words, normalize_unicode

_MAX_RESERVED_CHARS_PER_WORD = 4
_WORD_END_TYPES = TokenType.WORD_START | TokenType.SUBWORD
_PROPER_NAME_PATTERN = re.compile(r"[^\W\d_][^\W\d_A-Z]+")  # With a capital. "R2-D2" and "TV" take an article.
# The sound of the other initials, such as those of "unicorn", "hour" and "SUV", is left to the model.
_VOWEL_SOUND_PATTERN = re.compile(r"(?!eu|ewe|one)[aeio]")
_CONSONANT_SOUND_PATTERN = re.compile(r"[b-df-gj-np-tv-z]")
_ALL_TYPES = ~TokenType(0)


class ForcedToken(NamedTuple):
    token_id: int
    token_type: int


class PartialCaption(NamedTuple):
    text: str = ""  # Includes the text of `forced_tokens`.
    word_count: int = 0
    name_count: int = 0  # The names that `text` has, from the first.
    name_offset: int = 0  # The end of the last of those.
    forced_tokens: tuple[ForcedToken, ...] = ()  # The rest of a name or the prefix, which the beam must generate next.
    is_word_closed: bool = False  # True after a name or the prefix, whose last word may not be extended.


class LexicalConstraints:
    def __init__(
        self,
        text_constraints: TextConstraints,
        names: Sequence[str],
        word_range: tuple[int, int],
        vocabulary: Vocabulary,
        tokenizer: WordTokenizer | None,
    ) -> None:
        """Without a `tokenizer`, no text can be forced, and `names` are ignored."""
        self._prefix = text_constraints.prefix
        self._max_chars = text_constraints.max_chars
        self._names = list(map(normalize_unicode, names)) if tokenizer else []
        self._min_words, self._max_words = word_range
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._phrase_tokens: dict[str, tuple[ForcedToken, ...]] = {}
        patterns = [compile_name_pattern(word).pattern for word in text_constraints.banned_words]
        self._banned_pattern = re.compile("|".join(patterns), re.IGNORECASE) if patterns else None
        # Index n is for the names from the nth on, each with its space.
        pending_names = [self._names[index:] for index in range(len(self._names) + 1)]
        self._pending_words = [sum(map(count_words, names)) for names in pending_names]
        self._pending_chars = [sum(len(name) + 1 for name in names) for names in pending_names]
        self._chars_per_word = self._compute_chars_per_word()

    def create_initial_caption(self) -> PartialCaption:
        if not self._prefix:
            return PartialCaption()
        name_count, name_offset = count_leading_names(self._prefix, self._names)
        forced_tokens = self._encode_phrase(self._prefix)
        return PartialCaption(self._prefix, count_words(self._prefix), name_count, name_offset, forced_tokens, True)

    def get_allowed_token_types(self, caption: PartialCaption) -> int:
        allowed_types = _ALL_TYPES
        if caption.is_word_closed:
            allowed_types &= ~(TokenType.SUBWORD | TokenType.HYPHEN)
        if caption.word_count + self._pending_words[caption.name_count] >= self._max_words:
            allowed_types &= ~WORD_START_TYPES
        return allowed_types

    def get_char_budget(self, caption: PartialCaption) -> int | None:
        """Return an upper bound of the next token's characters, or None if there is no limit."""
        return None if self._max_chars is None else self._max_chars - len(caption.text) + (not caption.text)

    def can_finish(self, caption: PartialCaption) -> bool:
        return caption.name_count == len(self._names) and not caption.forced_tokens

    def append_token(self, caption: PartialCaption, token_id: int) -> PartialCaption | None:
        """Return `caption` with a token of the vocabulary, or None if that makes a constraint unsatisfiable."""
        token_type = int(self._vocabulary.token_types[token_id])
        word_count = caption.word_count + bool(token_type & int(WORD_START_TYPES))
        is_open = not token_type & int(_WORD_END_TYPES)
        return self._append_text(caption, self._vocabulary.tokens[token_id], word_count, is_open, ())

    def append_next_name(self, caption: PartialCaption) -> PartialCaption | None:
        """Return `caption` with its next name, whose tokens are then forced, or None if it has none or it cannot."""
        if caption.name_count == len(self._names) or (caption.text.endswith("-") and not caption.is_word_closed):
            return None
        name = self._names[caption.name_count]
        capitalized_name = name[0].upper() + name[1:]
        if not caption.text and name.islower() and compile_name_pattern(name).fullmatch(capitalized_name):
            name = capitalized_name
        return self._append_text(
            caption, f" {name}", caption.word_count + count_words(name), False, self._encode_phrase(name)
        )

    def has_wrong_article(self, caption: PartialCaption) -> bool:
        """Return whether `caption` ends with an indefinite article that does not suit its next name."""
        article = caption.text.rpartition(" ")[2].lower()
        if article not in ("a", "an"):
            return False
        name = self._names[caption.name_count]
        if _PROPER_NAME_PATTERN.match(name) and name[0].isupper():
            return True
        if _VOWEL_SOUND_PATTERN.match(name):
            return article == "a"
        return article == "an" and bool(_CONSONANT_SOUND_PATTERN.match(name))

    def _append_text(
        self,
        caption: PartialCaption,
        piece: str,
        word_count: int,
        is_open: bool,
        forced_tokens: tuple[ForcedToken, ...],
    ) -> PartialCaption | None:
        """`is_open` is true if a caption cannot end with `piece`."""
        text = caption.text + piece if caption.text else piece.lstrip()
        if self._banned_pattern and self._banned_pattern.search(text):
            return None
        name_count = caption.name_count
        name_offset = caption.name_offset
        if name_count < len(self._names):
            new_name_count, name_offset = count_leading_names(text, self._names[name_count:], name_offset)
            name_count += new_name_count
        pending_words = self._pending_words[name_count]
        if word_count + pending_words > self._max_words:
            return None
        if self._max_chars is not None:
            free_words = max(self._min_words - word_count - pending_words, is_open and name_count == len(self._names))
            if len(text) + self._pending_chars[name_count] + free_words * self._chars_per_word > self._max_chars:
                return None
        return PartialCaption(text, word_count, name_count, name_offset, forced_tokens, name_count > caption.name_count)

    def _compute_chars_per_word(self) -> int:
        """Return the characters to reserve for each word that is still needed to reach min_words."""
        required = summarize_required_text(self._prefix, self._names)
        free_words = self._min_words - required.word_count
        if self._max_chars is None or free_words <= 0:
            return MIN_CHARS_PER_WORD
        return min(_MAX_RESERVED_CHARS_PER_WORD, (self._max_chars + 1 - required.char_count) // free_words)

    def _encode_phrase(self, text: str) -> tuple[ForcedToken, ...]:
        """Return the tokens of `text`, typed so that they add its word count, whatever characters it has."""
        if text not in self._phrase_tokens:
            assert self._tokenizer is not None
            token_ids = self._tokenizer.encode_words(text)
            word_counts = [
                count_words(self._vocabulary.decode_tokens(token_ids[:end])) for end in range(len(token_ids) + 1)
            ]
            self._phrase_tokens[text] = tuple(
                ForcedToken(token_id, TokenType.WORD_START if after > before else TokenType.SUBWORD)
                for token_id, (before, after) in zip(token_ids, pairwise(word_counts), strict=True)
            )
        return self._phrase_tokens[text]
