"""Part-of-speech tagging with HanTa, and the tense and the nouns that follow from a caption's tags."""

import re
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise

from HanTa.HanoverTagger import HanoverTagger

from compro_cli.text.tag_corrections import correct_tags
from compro_cli.text.tags import (
    FINITE_BE,
    PAST_FORM_TAGS,
    PRESENT_PARTICIPLE_TAGS,
    PRESENT_TENSE_BE_TAGS,
    PRESENT_TENSE_TAGS,
    is_noun,
)
from compro_cli.text.words import normalize_unicode

TENSES = ("no v", "be + v", "v-ing", "v", "v-ed")

# In order of precedence, for a caption with several verbs.
_TAGS_BY_TENSE = {
    "be + v": frozenset({FINITE_BE}),
    "v": PRESENT_TENSE_TAGS | PRESENT_TENSE_BE_TAGS,
    "v-ing": PRESENT_PARTICIPLE_TAGS,
    "v-ed": PAST_FORM_TAGS,
}
_MAX_TAGGED_LENGTH = 30  # HanTa's time grows quadratically with the length of a word. It tags by the suffix.
_TOKEN_PATTERN = re.compile(r"[^\W_]+(?=n't)|n't|'(?:s|re|m|ve|ll|d)\b|[^\W_]+(?:-[^\W_]+)*|[,.;:!?]", re.IGNORECASE)


def classify_tense(caption: str) -> str:
    """Return the element of TENSES that describes the verbs of `caption`."""
    tags = {tag for _, tag in tag_tokens(normalize_unicode(caption))}
    return next((tense for tense, tense_tags in _TAGS_BY_TENSE.items() if tags & tense_tags), "no v")


def extract_nouns(caption: str) -> list[str]:
    """Return the nouns of `caption` in order. A compound such as "tennis ball" contributes only its last word."""
    tagged_tokens = [*tag_tokens(normalize_unicode(caption)), ("", "")]
    return [word for (word, tag), (_, next_tag) in pairwise(tagged_tokens) if is_noun(tag) and not is_noun(next_tag)]


@lru_cache(maxsize=4096)
def tag_tokens(caption: str) -> tuple[tuple[str, str], ...]:
    """Return (lowercase token, corrected tag) for each token of `caption`."""
    words = [_normalize_apostrophes(caption[start:end]).lower() for start, end in find_token_spans(caption)]
    if not words:
        return ()
    suffixes = [word[-_MAX_TAGGED_LENGTH:] for word in words]
    tags = _load_tagger().tag_sent([*suffixes, "."], taglevel=0)[:-1]
    return tuple(zip(words, correct_tags(suffixes, tags, _get_possible_tags), strict=True))


def find_token_spans(caption: str) -> list[tuple[int, int]]:
    """Return the (start, end) character offsets of each token that `tag_tokens` returns for `caption`."""
    return [match.span() for match in _TOKEN_PATTERN.finditer(_normalize_apostrophes(caption))]


def _normalize_apostrophes(text: str) -> str:
    return text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


@lru_cache(maxsize=65536)
def _get_possible_tags(word: str) -> frozenset[str]:
    return frozenset(tag for tag, _ in _load_tagger().tag_word(word, cutoff=8))


@cache
def _load_tagger() -> HanoverTagger:
    # Given a relative path, HanTa would unpickle a file of that name from the working directory.
    return HanoverTagger(str(files("HanTa") / "morphmodel_en.pgz"))
