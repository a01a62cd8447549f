"""The verbs that are common in captions, and their forms."""

import re

from compro_cli.text.tag_corrections import FINITE_BE_FORMS, ING_FORM_PATTERN, ING_NOUNS

_REGULAR_VERBS = """
    appear attempt balance bounce carry chase check chew climb compete crawl cross crouch dance descend dive enjoy face
    fetch float follow gather help hike huddle jump kick kiss laugh launch lean leap lick lift look move observe pass
    paddle peek perform pick play point pose pounce pour prepare pull push race raise reach relax rest return roll
    smile smoke sniff soar splash stare surf talk touch try turn use wade wait walk watch work wrestle
"""
# Irregular verbs, and those that double their final consonant.
_IRREGULAR_VERBS = """
    begin:began bite:bit blow:blew catch:caught chat:chatted dig:dug do:did drink:drank drive:drove eat:ate fall:fell
    fight:fought flip:flipped fly:flew get:got give:gave go:went hang:hung hold:held hug:hugged jog:jogged kneel:knelt
    lead:led make:made ride:rode run:ran shake:shook sing:sang sit:sat sleep:slept slide:slid speak:spoke spin:spun
    stand:stood step:stepped stick:stuck stop:stopped swim:swam swing:swung take:took throw:threw wear:wore write:wrote
"""
_PARTICIPLES = {
    "built",
    "drawn",
    "driven",
    "eaten",
    "flown",
    "hidden",
    "laid",
    "lit",
    "ridden",
    "seen",
    "shown",
    "taken",
    "worn",
}
_REGULAR_PAST_PATTERN = re.compile(r"\w*[aeiouy]\w*(?<!e)ed")  # Excludes "bed", "sled" and "speed".


def _inflect_verb(verb: str, suffix: str) -> str:
    """Return `verb` with `suffix`, which is "ed" or "s"."""
    stem = re.sub("(?<![aeiou])y$", "ie", verb)
    if suffix == "ed":
        return f"{stem.removesuffix('e')}ed"
    return f"{stem}es" if re.search("(s|sh|ch|o)$", stem) else f"{stem}s"


def _build_past_forms() -> dict[str, str]:
    """Return {present form: past form}, for base forms and third-person singular forms."""
    past_forms = {verb: _inflect_verb(verb, "ed") for verb in _REGULAR_VERBS.split()}
    past_forms |= dict(pair.split(":") for pair in _IRREGULAR_VERBS.split())
    past_forms |= {_inflect_verb(verb, "s"): past_form for verb, past_form in past_forms.items()}
    return past_forms | {"has": "had", "have": "had"}


PAST_FORMS = _build_past_forms()
_IRREGULAR_PAST_FORMS = {*PAST_FORMS.values(), *_PARTICIPLES}


def guess_verb_tense(word: str) -> str | None:
    """Return the tense that the lower-case `word` gives a caption if it is a verb, or None if it rarely is one.

    This ignores context, so it can guide a search, and only `classify_tense` can score its result.
    """
    if word in FINITE_BE_FORMS:
        return "be + v"
    if word in PAST_FORMS:
        return "v"
    if ING_FORM_PATTERN.fullmatch(word) and word not in ING_NOUNS:
        return "v-ing"
    if word in _IRREGULAR_PAST_FORMS or _REGULAR_PAST_PATTERN.fullmatch(word):
        return "v-ed"
    return None
