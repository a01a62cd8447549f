"""Rewrites of a caption: phrase reordering, truncation and conversion to the past tense.

References nearly always mention the person first. A model that is trained only on them learns that bias and ignores
the requested order, at almost no cost in loss; reordering makes the order informative. Too few references are short or
`v-ed` for a model to learn those controls, so some are truncated or converted.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from compro_cli.text.tagging import classify_tense
from compro_cli.text.verbs import PAST_FORMS
from compro_cli.text.words import count_words
from compro_cli.training.dataset import Example, Phrase, Segments, join_segments

_PREPOSITION = (
    r"(?:in front of|on top of|next to|out of|in|on|at|with|near|by|under|over|through|across|along|behind|beside"
    r"|against|into|onto|inside|outside|around|above|among|down|up|off|from|towards?)"
)
# The words that introduce a phrase and move with it, such as "on" in "runs on the beach".
_INTRODUCER_PATTERN = re.compile(
    rf"(?:,? and)?,? (?P<words>(?:(?:up|down|out|off) )?{_PREPOSITION}|(?<!is )(?<!are )wearing) $"
)
_VERBLESS_CONNECTOR_PATTERN = re.compile(rf",? (?:{_PREPOSITION}|and|of) |, ")
_REQUIRES_COMPLEMENT_PATTERN = re.compile(r"\b(is|are|dressed|while|and|covered|surrounded|filled)$")
_PASSIVE_CONNECTORS = {r"wear(s|ing)?": "worn by", r"hold(s|ing)?": "held by", r"carr(y|ies|ying)": "carried by"}
_CONTINUATION_PATTERN = re.compile(r" of |'s| and $")  # The phrase before such text needs what follows.


def iterate_caption_variants(example: Example) -> Iterator[str]:
    """Yield captions that together have the words of `example` and of all its rewrites."""
    yield example.caption
    yield replace(example, segments=_replace_present_verbs(example.segments)).caption
    for rewrite in (move_phrase_to_front, extract_fragment):
        for phrase_index in range(1, len(example.phrases)):
            yield rewrite_example(example, rewrite, phrase_index).caption


def rewrite_example(example: Example, rewrite: Callable[[Segments, int], Segments], phrase_index: int) -> Example:
    """Apply `rewrite` at `phrase_index`, and list the region sets in the order of the rewritten caption."""
    segments = rewrite(example.segments, phrase_index)
    set_order = [segment.set_index for segment in segments if isinstance(segment, Phrase)]
    renumbered_segments: Segments = [
        Phrase(segment.text, set_order.index(segment.set_index)) if isinstance(segment, Phrase) else segment
        for segment in segments
    ]
    region_sets = [example.region_sets[set_index] for set_index in set_order]
    return replace(example, region_sets=region_sets, segments=renumbered_segments)


def extract_fragment(segments: Segments, phrase_index: int) -> Segments:
    """Return the phrase at `phrase_index` and the phrases attached to it, such as "a ball in the grass"."""
    return segments[2 * phrase_index + 1 : _find_chain_end(segments, phrase_index)]


def truncate_caption(segments: Segments, phrase_index: int) -> Segments:
    """Return the caption up to the phrase before `phrase_index`, or all of it if that phrase would be incomplete."""
    is_incomplete = _CONTINUATION_PATTERN.match(join_segments([segments[2 * phrase_index]]))
    return segments if is_incomplete else segments[: 2 * phrase_index]


def move_phrase_to_front(segments: Segments, phrase_index: int) -> Segments:
    """Start the caption with the phrase at `phrase_index`.

    The result is "on the beach, a dog runs" if that is grammatical, and otherwise like "a kite held by a boy".
    """
    start = 2 * phrase_index + 1
    end = _find_chain_end(segments, phrase_index)
    leading_segments = _lowercase_first_letter(segments[: start - 1])
    preceding_text = join_segments([segments[start - 1]])
    moved_segments = segments[start:end]
    trailing_segments = segments[end:]

    introducer = _INTRODUCER_PATTERN.search(preceding_text)
    if introducer:
        remaining_text = preceding_text[: introducer.start()]
        ends_caption = count_words(join_segments(trailing_segments)) == 0
        modifies_subject = not remaining_text and _find_chain_end(segments, 0) >= start - 1
        if (ends_caption or modifies_subject) and not _REQUIRES_COMPLEMENT_PATTERN.search(remaining_text):
            fronted_segments = [f"{introducer['words']} ", *moved_segments, ", "]
            return [*fronted_segments, *leading_segments, remaining_text, *trailing_segments]
    return [*moved_segments, f" {_select_connector(preceding_text)} ", *leading_segments]


def _select_connector(preceding_text: str) -> str:
    """Return the passive form of the verb that ends `preceding_text`, or "and" if there is none."""
    for verb_pattern, connector in _PASSIVE_CONNECTORS.items():
        if re.search(rf"\b{verb_pattern} $", preceding_text):
            return connector
    return "and"


def _find_chain_end(segments: Segments, phrase_index: int) -> int:
    """Return the segment index after the phrase at `phrase_index` and the phrases attached to it without a verb."""
    end = 2 * phrase_index + 2
    while end + 1 < len(segments) and _VERBLESS_CONNECTOR_PATTERN.fullmatch(join_segments([segments[end]])):
        end += 2
    return end


def _lowercase_first_letter(segments: Segments) -> Segments:
    first_segment, *other_segments = (segment for segment in segments if segment)
    text = join_segments([first_segment])
    text = text[0].lower() + text[1:]
    return [text if isinstance(first_segment, str) else Phrase(text, first_segment.set_index), *other_segments]


# A finite verb follows its subject's phrase or a conjunction.
_PRESENT_VERB_PATTERN = re.compile(rf"(?P<prefix>^,? | (?:and|as|while) )(?P<verb>{'|'.join(PAST_FORMS)})\b")


def convert_to_past_tense(segments: Segments) -> Segments | None:
    """Return `segments` in the past tense, or None if no verb changes or the result is not classified as `v-ed`."""
    past_segments = _replace_present_verbs(segments)
    if past_segments == segments or classify_tense(join_segments(past_segments)) != "v-ed":
        return None
    return past_segments


def _replace_present_verbs(segments: Segments) -> Segments:
    def replace_verb(match: re.Match[str]) -> str:
        return match["prefix"] + PAST_FORMS[match["verb"]]

    return [
        _PRESENT_VERB_PATTERN.sub(replace_verb, segment) if isinstance(segment, str) else segment
        for segment in segments
    ]
