"""Samples the names that a training request gives to its region sets."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from random import Random
from typing import Self

from compro_cli.text.names import list_number_forms
from compro_cli.training.dataset import Example, Phrase

_DETERMINER_PATTERN = re.compile(
    r"^((a|an|the|his|her|their|its|some|several|many|another|one|two|three|four|five) )+", re.IGNORECASE
)
# GPT-2's vocabulary writes a leading space as this character.
_PROPER_NAME_PATTERN = re.compile(r"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}[A-Z][a-z]{3,}")
_PLURAL_ENDINGS = ("s", "men", "people")
_NAME_WORD_COUNTS = (1, 2, 4)
_NAME_WORD_COUNT_WEIGHTS = (0.6, 0.2, 0.2)
_SINGULAR_PROBABILITY = 0.25
_PROPER_NAME_PROBABILITY = 0.3


def sample_name(phrase_text: str, rng: Random) -> str:
    """Return the last words of `phrase_text`, without determiners. A lone head noun is sometimes made singular."""
    words = _DETERMINER_PATTERN.sub("", phrase_text[0].lower() + phrase_text[1:]).split() or phrase_text.split()
    (word_count,) = rng.choices(_NAME_WORD_COUNTS, _NAME_WORD_COUNT_WEIGHTS)
    if word_count == 1 and rng.random() < _SINGULAR_PROBABILITY:
        return next((form for form in list_number_forms(words[-1]) if len(form) < len(words[-1])), words[-1])
    return " ".join(words[-word_count:])


@dataclass(frozen=True, slots=True)
class NameLexicon:
    """Words that replace a phrase's noun, so that the model learns to copy a name that the image does not suggest."""

    nouns: list[str]
    proper_names: list[str]

    @classmethod
    def from_examples(cls, examples: list[Example], gpt2_tokens: Iterable[str]) -> Self:
        """Take the singular nouns of `examples`, and the capitalized words that GPT-2 lacks in lowercase."""
        texts = {phrase.text for example in examples for phrase in example.phrases}
        texts.update(label for example in examples for label in example.image.labels or ())
        head_words = {word for text in texts for word in text.lower().split()[-1:]}
        tokens = set(gpt2_tokens)
        capitalized_tokens = filter(_PROPER_NAME_PATTERN.fullmatch, tokens)
        return cls(
            sorted(word for word in head_words if word.isalpha() and not word.endswith("s")),
            sorted(token[1:] for token in capitalized_tokens if token[0] + token[1:].lower() not in tokens),
        )

    def substitute_name(self, phrase: Phrase, rng: Random) -> tuple[Phrase, str]:
        """Return `phrase` with a random name, and that name. A plural keeps its noun, with which a verb may agree."""
        if phrase.text.endswith(_PLURAL_ENDINGS):
            return phrase, sample_name(phrase.text, rng)
        if not self.nouns or rng.random() < _PROPER_NAME_PROBABILITY:
            name = " ".join(rng.sample(self.proper_names, rng.choice((1, 1, 2))))
            return replace(phrase, text=name), name
        name = rng.choice(self.nouns)
        modifiers = phrase.text.split()[:-1]
        if " ".join(modifiers).lower() in ("a", "an"):
            modifiers = [modifiers[0][0] + ("n" if name[0] in "aeiou" else "")]
        return replace(phrase, text=" ".join([*modifiers, name])), name
