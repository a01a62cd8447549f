"""Finds the noun phrases of a caption that may denote a visible object."""

from typing import NamedTuple

from compro_cli.text import tags
from compro_cli.text.names import list_number_forms
from compro_cli.text.phrases import find_noun_phrases
from compro_cli.text.synonyms import is_known_term
from compro_cli.text.tagging import find_token_spans, tag_tokens

# Quantities, positions, times and words for the image itself.
_NON_OBJECT_TEXT = """
    group bunch pair herd flock lot number variety assortment row line stack set piece slice kind type sort series half
    collection array part item object thing something other another each one body
    front top side back middle center end edge bottom left right next background foreground distance place area air
    mid midair way time day night picture photo photograph image view shot close closeup up scene color use trick game
    match
"""
_NON_OBJECT_NOUNS = frozenset(_NON_OBJECT_TEXT.split())
# These nouns denote several objects, even if they are not tagged as plurals.
_PLURAL_NOUN_TEXT = "people men women children gentlemen cattle geese crowd family team couple"
_PLURAL_NOUNS = frozenset(_PLURAL_NOUN_TEXT.split())
_PLURAL_QUANTIFIERS = ("herd of ", "flock of ")  # They precede nouns without a plural form, such as "sheep".


class ObjectPhrase(NamedTuple):
    start: int  # A character offset into the caption.
    end: int  # Exclusive.
    head: str  # The head noun, in lowercase.
    name: str  # The head noun, with the preceding word if they form a compound.
    is_plural: bool


def find_object_phrases(caption: str) -> list[ObjectPhrase]:
    """Return, in order, the noun phrases of the NFC `caption` whose head noun may denote an object."""
    tagged_tokens = tag_tokens(caption)
    token_spans = find_token_spans(caption)
    token_index_by_end = {end: index for index, (_, end) in enumerate(token_spans)}
    phrases = []
    for start, end in find_noun_phrases(caption):
        head_index = token_index_by_end[end]
        head, tag = tagged_tokens[head_index]
        if not _is_object(head, tag, precedes_of=caption.startswith(" of ", end)):
            continue
        name = head
        if token_spans[head_index][0] > start:
            modifier, modifier_tag = tagged_tokens[head_index - 1]
            if tags.is_noun(modifier_tag) or is_known_term(f"{modifier} {head}"):
                name = f"{modifier} {head}"
        is_plural = (
            tag == tags.PLURAL_NOUN or head in _PLURAL_NOUNS or caption[:start].lower().endswith(_PLURAL_QUANTIFIERS)
        )
        phrases.append(ObjectPhrase(start, end, head, name, is_plural))
    return phrases


def _is_object(head: str, tag: str, precedes_of: bool) -> bool:
    if head == "couple":
        return not precedes_of
    return (tags.is_noun(tag) or head == "someone") and _NON_OBJECT_NOUNS.isdisjoint(list_number_forms(head))
