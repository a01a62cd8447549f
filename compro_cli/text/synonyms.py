"""Relates names to region labels: the same term, a synonym (sofa, couch) or a hyponym (kitten, cat)."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from compro_cli.text.names import list_number_forms
from compro_cli.text.taxonomy import ATTRIBUTIVE_NOUNS, COLLECTIVE_NOUNS, IDIOMATIC_COMPOUNDS, SYNSETS, Synset
from compro_cli.text.words import normalize_unicode

_PREPOSITION_PATTERN = re.compile(r" (?:of|in|on|with|at|for|from) ")


def _index_synsets() -> dict[str, list[Synset]]:
    synsets_by_term = defaultdict(list)
    for synset in SYNSETS:
        for term in synset.synonyms:
            synsets_by_term[term].append(synset)
    return dict(synsets_by_term)


_SYNSETS_BY_TERM = _index_synsets()
_KNOWN_TERMS = IDIOMATIC_COMPOUNDS.union(*(synset.synonyms | synset.hyponyms for synset in SYNSETS))


def find_labels_for_name(name: str, labels: Sequence[str]) -> list[int]:
    """Return the indices of the `labels` that are most closely related to `name`, or [] if none is related."""
    distances = [_measure_distance(name, label) for label in labels]
    min_distance = min((distance for distance in distances if distance is not None), default=None)
    return [index for index, distance in enumerate(distances) if distance is not None and distance == min_distance]


@lru_cache(maxsize=4096)
def list_label_terms(label: str) -> frozenset[str]:
    """Return the terms that name a region with `label`: its head term, and that term's synonyms and hyponyms."""
    head_term = _find_head_term(_normalize_term(label))
    return _list_synonyms(head_term) | _list_hyponyms(head_term)


@lru_cache(maxsize=65536)
def _measure_distance(name: str, label: str) -> int | None:
    """Return the rank of the closest relation between `name` and `label`, from 0, or None if they are unrelated."""
    name = _normalize_term(name)
    label = _normalize_term(label)
    if not name or not label:
        return None
    name_forms = list_term_forms(name)
    label_forms = list_term_forms(label)
    head_term = _find_head_term(name)
    head_forms = list_term_forms(head_term)
    is_idiomatic = not IDIOMATIC_COMPOUNDS.isdisjoint(label_forms)
    relations = (
        label in name_forms,  # chairs, chair
        label in head_forms,  # red car, car
        not head_forms.isdisjoint(_list_synonyms(label)),  # sofa, couch
        not head_forms.isdisjoint(_list_hyponyms(label)),  # kitten, cat
        not is_idiomatic and any(label.endswith(f" {form}") for form in name_forms),  # sign, stop sign
        not label_forms.isdisjoint(_list_hyponyms(head_term)),  # animal, cat
    )
    return relations.index(True) if any(relations) else None


def _normalize_term(text: str) -> str:
    """Return `text` in NFC and casefolded, with one space in place of each run of spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", " ", normalize_unicode(text).casefold()).strip()


def is_known_term(term: str) -> bool:
    """Return whether the taxonomy has the lowercase `term`, in the singular or the plural."""
    return not _KNOWN_TERMS.isdisjoint(list_term_forms(term))


def list_term_forms(term: str) -> frozenset[str]:
    """Return `term` with its last word in the singular and in the plural."""
    modifiers, separator, last_word = term.rpartition(" ")
    return frozenset(modifiers + separator + form for form in list_number_forms(last_word))


def _find_head_term(phrase: str) -> str:
    """Return the longest known term that ends the head of `phrase`, or else its last word: "big hot dog", "hot dog"."""
    head, *complements = _PREPOSITION_PATTERN.split(phrase, maxsplit=1)
    words = head.split(" ")
    if phrase.startswith(f"{head} of ") and not COLLECTIVE_NOUNS.isdisjoint(list_number_forms(words[-1])):
        words = _PREPOSITION_PATTERN.split(complements[0])[0].split(" ")
    if _is_enumeration(words):
        return phrase
    compound = " ".join(words[-2:])  # No known term has more than two words.
    return compound if is_known_term(compound) else words[-1]


def _is_enumeration(words: list[str]) -> bool:
    """Return whether `words` list several objects, as "cat and dog" does and "black and white dog" does not."""
    conjuncts = [word for word, next_word in pairwise(words) if word.endswith(",") or next_word in ("and", "or")]
    return any(map(is_known_term, {word.removesuffix(",") for word in conjuncts} - ATTRIBUTIVE_NOUNS))


def _find_synsets(term: str) -> list[Synset]:
    return [synset for form in list_term_forms(term) for synset in _SYNSETS_BY_TERM.get(form, ())]


def _list_synonyms(term: str) -> frozenset[str]:
    return frozenset({term}).union(*(synset.synonyms for synset in _find_synsets(term)))


@lru_cache(maxsize=4096)
def _list_hyponyms(term: str) -> frozenset[str]:
    """Return the direct and indirect hyponyms of `term`, with their synonyms."""
    direct_hyponyms = {hyponym for synset in _find_synsets(term) for hyponym in synset.hyponyms}
    return frozenset().union(*(_list_synonyms(hyponym) | _list_hyponyms(hyponym) for hyponym in direct_hyponyms))
