"""Finds names in a caption: as whole words, in any letter case, with the last word in the singular or the plural."""

import re
from collections.abc import Sequence
from functools import lru_cache

from compro_cli.text.words import FUNCTION_WORDS, normalize_unicode

_IRREGULAR_NOUNS = """
    person:people child:children foot:feet tooth:teeth goose:geese mouse:mice ox:oxen cactus:cacti fungus:fungi
    die:dice knife:knives wife:wives life:lives leaf:leaves loaf:loaves calf:calves half:halves wolf:wolves elf:elves
    shelf:shelves scarf:scarves hoof:hooves thief:thieves
"""
_PLURAL_BY_SINGULAR = dict(pair.split(":") for pair in _IRREGULAR_NOUNS.split())
_SINGULAR_BY_PLURAL = {plural: singular for singular, plural in _PLURAL_BY_SINGULAR.items()}
# Each rule whose pattern matches gives a form, because "ies" and "es" are ambiguous: ponies and ties, buses and vases.
_NUMBER_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=[^aeiou])y$", "ies"),
        (r"(ss|us|[xzo]|[cs]h)$", r"\1es"),
        (r"(?<!hu)man$", "men"),
        (r"(?<=[^s])$", "s"),
        (r"(?<=\w[^aeiou])ies$", "y"),
        (r"(?<=\w)(ss|us|[xzo]|[cs]h)es$", r"\1"),
        (r"men$", "man"),
        (r"(?<=\w[^su])s$", ""),
    )
]


@lru_cache(maxsize=65536)
def list_number_forms(word: str) -> tuple[str, ...]:
    """Return the lower-case `word`, followed by its possible singular or plural forms. Some may not be real words."""
    if word in FUNCTION_WORDS:
        return (word,)
    forms = [word, _PLURAL_BY_SINGULAR.get(word, word), _SINGULAR_BY_PLURAL.get(word, word)]
    forms += [pattern.sub(replacement, word, count=1) for pattern, replacement in _NUMBER_RULES]
    return tuple(dict.fromkeys(form for form in forms if form not in FUNCTION_WORDS))  # "is" is no plural of "I".


@lru_cache(maxsize=65536)
def compile_name_pattern(name: str) -> re.Pattern[str]:
    """Return the pattern of an occurrence of `name`, which must not be blank, in NFC text."""
    *leading_words, last_word = normalize_unicode(name).split()
    last_forms = "|".join(map(re.escape, (last_word, *list_number_forms(last_word.lower()))))
    words = r"\s+".join([*map(re.escape, leading_words), f"(?:{last_forms})"])
    return re.compile(rf"(?<!\w){words}(?!\w)", re.IGNORECASE)


def count_leading_names(text: str, names: Sequence[str], offset: int = 0) -> tuple[int, int]:
    """Return how many of `names`, from the first, occur in order in `text[offset:]`, and the offset after the last."""
    for count, name in enumerate(names):
        match = compile_name_pattern(name).search(text, offset)
        if not match:
            return count, offset
        offset = match.end()
    return len(names), offset


def find_first_name(text: str, names: Sequence[str]) -> str | None:
    """Return the first of `names` that occurs in `text`."""
    return next((name for name in names if compile_name_pattern(name).search(text)), None)
