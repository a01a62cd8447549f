"""Rules that correct HanTa's part-of-speech tags on captions.

HanTa was trained on prose. Captions are often sentence fragments, in which it tags many verbs as nouns. The corrected
tags both label the training data and score tense compliance, so a change to a rule affects both.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from compro_cli.text.tags import (
    ADJECTIVE,
    ADVERB_PARTICLE,
    ARTICLE,
    BASE_VERB,
    CARDINAL_NUMBER,
    COMMON_NOUN_PREFIX,
    FINITE_BE,
    INFINITIVE_MARKER,
    INFINITIVE_VERB,
    MODAL_VERB,
    PAST_PARTICIPLE,
    PERSONAL_PRONOUN,
    PLURAL_NOUN,
    POSSESSIVE_DETERMINER,
    POSSESSIVE_MARKER,
    PREPOSITION,
    PREPOSITION_OF,
    PRESENT_PARTICIPLE,
    PRESENT_TENSE_TAGS,
    SINGULAR_NOUN,
    THIRD_PERSON_VERB,
    is_adjective,
    is_lexical_verb,
    is_noun,
)

TagLookup = Callable[[str], Collection[str]]

FINITE_BE_FORMS = {"am", "is", "are", "was", "were", "'re", "'m"}
_CONTRACTING_PRONOUNS = {"he", "she", "it", "that", "there", "who", "what", "here"}  # A following "'s" means "is".
_PLURAL_WORDS = {"people", "children", "men", "women", "others", "they"}
_SINGULAR_DETERMINERS = {"a", "an", "one", "another"}
_BASE_FORM_PARTICIPLES = {"run", "come"}

# Directly after a noun, an action word is nearly always a verb, but some can also end a compound: "a fruit stand".
_COMPOUND_HEADS = {"dance", "fight", "jump", "race", "ride", "run", "ski", "slide", "stand", "swing", "walk"}
_ACTION_WORDS = _COMPOUND_HEADS | {"cheer", "hold", "hug", "kiss", "laugh", "leap", "look", "play", "pose", "smile"}
_ACTION_WORDS |= {"stare", "surf", "swim", "talk", "watch", "wrestle"}

ING_FORM_PATTERN = re.compile(r"(?!\w*thing$|during$)\w*[aeiouy]\w*ing")  # Excludes "swing" and "something".
ING_NOUNS = {"awning", "bedding", "building", "ceiling", "clothing", "evening", "morning", "opening", "painting"}
ING_NOUNS |= {"railing", "setting", "wedding", "clearing", "gathering", "siding", "frosting", "icing", "lighting"}

_DETERMINER_TAGS = {ARTICLE, POSSESSIVE_DETERMINER}
_PRENOMINAL_TAGS = {ADJECTIVE, PREPOSITION, PREPOSITION_OF, CARDINAL_NUMBER}
_OBJECT_START_TAGS = {*_DETERMINER_TAGS, PERSONAL_PRONOUN, ADVERB_PARTICLE}


class _PhraseContext(NamedTuple):
    """The words that introduce a noun phrase, such as ("in", "a") for "in a red vest". An absent word is ""."""

    preceding_word: str
    determiner: str


def correct_tags(words: list[str], tags: list[str], get_possible_tags: TagLookup) -> list[str]:
    """Return a corrected copy of `tags`, which has one tag for each of the lowercase `words`.

    `get_possible_tags` returns the tags that the tagger's lexicon allows for a word.
    """
    tags = list(tags)
    # Each correction depends on the corrected tags to its left.
    for index in range(len(words)):
        tags[index] = _correct_tag(words, tags, index)
    if FINITE_BE not in tags and PRESENT_TENSE_TAGS.isdisjoint(tags):
        _retag_main_verb(words, tags, get_possible_tags)
    return tags


def _correct_tag(words: list[str], tags: list[str], index: int) -> str:
    """Return the tag of `words[index]` that is consistent with the words before it."""
    word = words[index]
    tag = tags[index]
    previous_word = words[index - 1] if index else ""
    previous_tag = tags[index - 1] if index else ""
    if word in FINITE_BE_FORMS:
        return FINITE_BE
    if word == "'s":
        return FINITE_BE if previous_word in _CONTRACTING_PRONOUNS else POSSESSIVE_MARKER
    if is_lexical_verb(tag) and previous_tag in (*_DETERMINER_TAGS, POSSESSIVE_MARKER):
        return SINGULAR_NOUN if tag in (BASE_VERB, THIRD_PERSON_VERB, INFINITIVE_VERB) else ADJECTIVE
    if tag in (BASE_VERB, THIRD_PERSON_VERB) and (index == 0 or previous_tag in _PRENOMINAL_TAGS):
        return SINGULAR_NOUN if tag == BASE_VERB else PLURAL_NOUN
    if tag == PAST_PARTICIPLE and word in _BASE_FORM_PARTICIPLES and is_noun(previous_tag):
        return BASE_VERB
    is_ing_form = ING_FORM_PATTERN.fullmatch(word) and word not in ING_NOUNS
    if is_ing_form and (is_noun(previous_tag) or previous_word in _PLURAL_WORDS):
        return PRESENT_PARTICIPLE
    # An infinitive requires a preceding "to" or modal verb.
    if tag == INFINITIVE_VERB and {INFINITIVE_MARKER, MODAL_VERB}.isdisjoint(tags[:index]):
        return BASE_VERB
    return tag


def _retag_main_verb(words: list[str], tags: list[str], get_possible_tags: TagLookup) -> None:
    """Retag in `tags` the first noun that can be the subject's verb, such as "jumps" in "a dog in a vest jumps up"."""
    for index in range(1, len(words)):
        next_tag = _get_next_tag(tags, index)
        precedes_verb = is_lexical_verb(next_tag) and next_tag != PRESENT_PARTICIPLE
        if not tags[index].startswith(COMMON_NOUN_PREFIX) or precedes_verb:
            continue
        verb_tag = _match_action_verb(words, tags, index) or _match_other_verb(words, tags, index, get_possible_tags)
        if verb_tag:
            tags[index] = verb_tag
            return


def _match_action_verb(words: list[str], tags: list[str], index: int) -> str | None:
    """Return the verb tag of `words[index]` if it is one of _ACTION_WORDS and agrees with the subject."""
    word = words[index]
    follows_noun = is_noun(tags[index - 1])
    is_last_word = not any(map(str.isalnum, words[index + 1 :]))
    context = _find_phrase_context(words, tags, index)
    if word in _ACTION_WORDS and follows_noun and _has_plural_subject(words, tags, index):
        # "girls in a school play" ends with a compound; "a man and a woman stand" does not.
        is_compound = word in _COMPOUND_HEADS or (is_last_word and context.determiner in _SINGULAR_DETERMINERS)
        return BASE_VERB if context.preceding_word == "and" or not is_compound else None
    is_third_person_form = word.endswith("s") and (
        word[:-1] in _ACTION_WORDS or word.removesuffix("es") in _ACTION_WORDS
    )
    if is_third_person_form and context != ("of", ""):
        # "a boy in green jumps up"
        follows_color = tags[index - 1] == ADJECTIVE and context == ("in", "") and not is_last_word
        if (follows_noun or follows_color) and _has_singular_subject(words, tags):
            return THIRD_PERSON_VERB
    return None


def _match_other_verb(words: list[str], tags: list[str], index: int, get_possible_tags: TagLookup) -> str | None:
    """Return the verb tag of `words[index]` if the adjacent words indicate a verb, as in "two men practice"."""
    word = words[index]
    next_tag = _get_next_tag(tags, index)
    follows_plural = _is_plural(words[index - 1], tags[index - 1])
    if not (is_noun(tags[index - 1]) or follows_plural) or is_lexical_verb(next_tag):
        return None
    determiner = _find_phrase_context(words, tags, index).determiner
    follows_singular = not follows_plural and determiner in _SINGULAR_DETERMINERS
    # A phrase that starts with "a" cannot end with a plural noun, so this is a verb even if the lexicon lacks it.
    if follows_singular and tags[index] == PLURAL_NOUN and word.endswith("s") and not is_noun(next_tag):
        return THIRD_PERSON_VERB
    if PRESENT_PARTICIPLE in tags[:index]:
        return None
    possible_tags = get_possible_tags(word)
    has_object = next_tag in _OBJECT_START_TAGS
    can_be_base_verb = BASE_VERB in possible_tags or INFINITIVE_VERB in possible_tags
    if can_be_base_verb and (follows_plural or (has_object and _has_plural_subject(words, tags, index))):
        return BASE_VERB
    if THIRD_PERSON_VERB in possible_tags and not follows_plural and (has_object or follows_singular):
        return THIRD_PERSON_VERB
    return None


def _find_phrase_context(words: list[str], tags: list[str], end: int) -> _PhraseContext:
    """Return the context of the run of nouns and adjectives that ends before index `end`."""
    start = end
    while start and (is_noun(tags[start - 1]) or is_adjective(tags[start - 1])):
        if words[start - 1] in _SINGULAR_DETERMINERS:
            break
        start -= 1
    determiner = ""
    if start and (tags[start - 1] in _DETERMINER_TAGS or words[start - 1] in _SINGULAR_DETERMINERS):
        start -= 1
        determiner = words[start]
    return _PhraseContext(words[start - 1] if start else "", determiner)


def _get_next_tag(tags: list[str], index: int) -> str:
    return tags[index + 1] if index + 1 < len(tags) else ""


def _is_plural(word: str, tag: str) -> bool:
    return tag == PLURAL_NOUN or word in _PLURAL_WORDS


def _has_plural_subject(words: list[str], tags: list[str], verb_index: int) -> bool:
    return "and" in words[:verb_index] or any(map(_is_plural, words[:verb_index], tags))


def _has_singular_subject(words: list[str], tags: list[str]) -> bool:
    if words[0] in _SINGULAR_DETERMINERS:
        return True
    noun_index = next(index for index, tag in enumerate(tags) if is_noun(tag))
    return tags[0] != CARDINAL_NUMBER and not _is_plural(words[noun_index], tags[noun_index])
