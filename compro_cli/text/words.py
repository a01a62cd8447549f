"""Word counting, function words, Unicode normalization and detokenization."""

import re
import unicodedata
from bisect import bisect_left

MAX_WORDS = 60

# Words after which a phrase may be incomplete: "sits down" is complete, but "walks down" lacks its object.
_FUNCTION_WORD_TEXT = """
    a an the another its his their my your our whose every very
    and or but nor while whilst as because although if than that which who where when
    about above across after against along alongside amid amidst among amongst around at atop before behind below
    beneath beside between beyond by down during for from in inside into like near next of off on onto outside over past
    through throughout to toward towards under underneath until up upon via with within without
    is are was were has have being wearing holding carrying
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORD_TEXT.split())

_WORD_PATTERN = re.compile(r"[^\W_]\S*")
_TOKENIZER_SPACE_PATTERN = re.compile(r" (?=(?:[,.;:!?)%]|'(?:s|re|m|ve|ll|d)?|n't)(?!\w))|(?<=[(#$]) ", re.IGNORECASE)


def count_words(text: str) -> int:
    """Count the whitespace-separated tokens of `text` that contain a letter or a digit."""
    return len(_WORD_PATTERN.findall(text))


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode form NFC. macOS, for example, stores accents as separate combining characters."""
    return unicodedata.normalize("NFC", text)


def detokenize_text(tokenized_text: str, spans: list[tuple[int, int]]) -> tuple[str, list[tuple[int, int]]]:
    """Remove the spaces that a tokenizer inserted in `tokenized_text`, as in "the dog 's ball , red".

    Return the resulting text, and the (start, end) character offsets of `spans` in it.
    """
    removed_offsets = _find_tokenizer_spaces(tokenized_text)
    text = "".join(character for offset, character in enumerate(tokenized_text) if offset not in removed_offsets)

    def shift_offset(offset: int) -> int:
        return offset - bisect_left(removed_offsets, offset)

    return text, [(shift_offset(start), shift_offset(end)) for start, end in spans]


def get_head_word(phrase: str) -> str:
    """Return the last word of the noun phrase `phrase` in lowercase. In English it is nearly always the head noun."""
    without_possessives = re.sub(r"'s\b", "", normalize_unicode(phrase).lower())
    words = re.findall(r"[^\W_]+(?:-[^\W_]+)*", without_possessives)
    return words[-1] if words else phrase


def _find_tokenizer_spaces(text: str) -> list[int]:
    """Return the sorted offsets of the spaces in `text` that detach punctuation, clitics or quotation marks."""
    space_offsets = {match.start() for match in _TOKENIZER_SPACE_PATTERN.finditer(text)}
    quote_offsets = [match.start() for match in re.finditer('"', text)]
    # Quotation marks alternate between opening and closing.
    inner_offsets = [offset + 1 for offset in quote_offsets[::2]] + [offset - 1 for offset in quote_offsets[1::2]]
    space_offsets.update(offset for offset in inner_offsets if text[offset : offset + 1] == " ")
    return sorted(space_offsets)
