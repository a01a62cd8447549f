"""Noun phrase chunking, by a regular expression over one symbol per part-of-speech tag."""

import re
from typing import NamedTuple

from compro_cli.text import tags
from compro_cli.text.tagging import find_token_spans, tag_tokens

_TAGS_BY_SYMBOL = {
    "D": (tags.ARTICLE, tags.POSSESSIVE_DETERMINER, tags.DETERMINER, tags.CARDINAL_NUMBER, tags.ORDINAL_NUMBER),
    "N": (tags.INDEFINITE_PRONOUN, tags.UNCLASSIFIED, tags.ALPHABETIC_SYMBOL),
    "r": (tags.ADVERB,),
    "&": (tags.COORDINATING_CONJUNCTION, tags.PUNCTUATION),
    "p": (tags.PREPOSITION,),
    "v": (tags.PAST_PARTICIPLE, tags.PAST_TENSE_VERB, tags.PRESENT_PARTICIPLE),
}
_SYMBOL_BY_TAG = {tag: symbol for symbol, symbol_tags in _TAGS_BY_SYMBOL.items() for tag in symbol_tags}
_MODIFIERS = r"(?:r?A(?:&{0,2}r?A|v(?=[AN]))*)"  # "very big, black and white", "white spotted"
_PHRASE_PATTERN = re.compile(
    rf"""
      D*{_MODIFIERS}?N+(?:A+N+)?  # "a red kite"
    | D+{_MODIFIERS}?             # "the other"
    | (?<=[pv]){_MODIFIERS}       # "red" in "dressed in red"
    """,
    re.VERBOSE,
)


class NounPhrase(NamedTuple):
    """Character offsets into a caption. `end` is exclusive."""

    start: int
    end: int


def find_noun_phrases(caption: str) -> list[NounPhrase]:
    """Return the non-recursive noun phrases of `caption` in order: "a pile of leaves" has two."""
    symbols = "".join(_get_symbol(tag) for _, tag in tag_tokens(caption))
    token_spans = find_token_spans(caption)
    return [
        NounPhrase(token_spans[match.start()][0], token_spans[match.end() - 1][1])
        for match in _PHRASE_PATTERN.finditer(symbols)
    ]


def _get_symbol(tag: str) -> str:
    if tags.is_noun(tag):
        return "N"
    if tags.is_adjective(tag):
        return "A"
    return _SYMBOL_BY_TAG.get(tag, ".")
