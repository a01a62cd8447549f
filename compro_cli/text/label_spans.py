"""Finds the words of a caption that name a region label: the label itself, a synonym or a hyponym."""

import re

from compro_cli.text.names import compile_name_pattern
from compro_cli.text.synonyms import is_known_term, list_label_terms, list_term_forms
from compro_cli.text.taxonomy import ATTRIBUTIVE_NOUNS, COLLECTIVE_NOUNS, IDIOMATIC_COMPOUNDS

# A word, and the next word if only spaces or a hyphen separate them.
_WORD_PATTERN = re.compile(r"([^\W_]+)(?=(?:[\s-]+([^\W_]+))?)")


def find_label_spans(text: str, label: str) -> list[tuple[int, int]]:
    """Return the (start, end) character offsets of each occurrence of `label` in the NFC `text`, in order."""
    terms = list_label_terms(label)
    if not all(term.replace(" ", "").isalnum() for term in terms):  # Such a label is not a sequence of words.
        return [match.span() for match in compile_name_pattern(label).finditer(text)]
    spans = []
    offset = 0
    for match in _WORD_PATTERN.finditer(text):
        if match.start() < offset:
            continue
        word = match[1].casefold()
        next_word = (match[2] or "").casefold()
        compound = f"{word} {next_word}"
        if next_word and is_known_term(compound):
            offset = match.end(2)
            forms = list_term_forms(compound)
            if forms.isdisjoint(IDIOMATIC_COMPOUNDS):
                forms |= list_term_forms(next_word)  # A stop sign is a sign, but a hot dog is no dog.
        else:
            offset = match.end()
            forms = list_term_forms(word)
            if _is_modifier(word, next_word) or (next_word == "of" and _is_quantifier(forms, label)):
                continue
        if not forms.isdisjoint(terms):
            spans.append((match.start(), offset))
    return spans


def _is_modifier(word: str, next_word: str) -> bool:
    """Return whether `word` only describes `next_word`, as in "baby elephant", which names no person."""
    return word in ATTRIBUTIVE_NOUNS and is_known_term(next_word)


def _is_quantifier(word_forms: frozenset[str], label: str) -> bool:
    """Return whether a word before "of" only counts other objects, as in "a couple of dogs"."""
    return not word_forms.isdisjoint(COLLECTIVE_NOUNS) and word_forms.isdisjoint(label.casefold().split())
