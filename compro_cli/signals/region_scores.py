"""Measures, from the text of a caption, whether it names its region sets."""

from collections.abc import Sequence
from typing import NamedTuple

from compro_cli.metrics.nouns import compute_needleman_wunsch, compute_soft_iou
from compro_cli.signals.region_names import WHOLE_IMAGE_LABEL
from compro_cli.text.label_spans import find_label_spans
from compro_cli.text.names import compile_name_pattern
from compro_cli.text.tagging import extract_nouns
from compro_cli.text.vectors import WordVectors
from compro_cli.text.words import get_head_word, normalize_unicode

_Span = tuple[int, int]  # Character offsets. The end is exclusive.


class RegionCompliance(NamedTuple):
    regions_named: list[bool | None]  # None for a set that has no name.
    regions_ok: bool | None  # None if no set has a name.


def measure_region_compliance(
    caption: str, names: Sequence[str], labels: Sequence[str], requires_order: bool
) -> RegionCompliance:
    """Return whether `caption` names each set, by its entry in `names` or else in `labels`. "" is no entry.

    Each occurrence in the caption names at most one set.
    """
    text = normalize_unicode(caption)
    spans_by_set = {}
    for set_index, (name, label) in enumerate(zip(names, labels, strict=True)):
        if name:
            spans_by_set[set_index] = [match.span() for match in compile_name_pattern(name).finditer(text)]
        elif label and label != WHOLE_IMAGE_LABEL:
            spans_by_set[set_index] = find_label_spans(text, label)
    is_in_order = _occur_in_order(list(spans_by_set.values()))
    named_sets = set(spans_by_set) if is_in_order else _assign_spans(spans_by_set, names)
    regions_named = [index in named_sets if index in spans_by_set else None for index in range(len(names))]
    regions_ok = is_in_order if requires_order else len(named_sets) == len(spans_by_set)
    return RegionCompliance(regions_named, regions_ok if spans_by_set else None)


def compute_noun_scores(caption: str, set_names: Sequence[str], word_vectors: WordVectors) -> tuple[float, float]:
    """Return the NW score and the soft IoU between the nouns of `caption` and the head words of `set_names`."""
    head_words = [get_head_word(name) for name in set_names]
    similarities = word_vectors.compute_similarities(head_words, extract_nouns(caption))
    return compute_needleman_wunsch(similarities), compute_soft_iou(similarities)


def _occur_in_order(spans_per_set: list[list[_Span]]) -> bool:
    offset = 0
    for spans in spans_per_set:
        span_ends = [end for start, end in spans if start >= offset]
        if not span_ends:
            return False
        offset = min(span_ends)
    return True


def _assign_spans(spans_by_set: dict[int, list[_Span]], names: Sequence[str]) -> set[int]:
    """Return the sets that get a span of their own, in any order.

    Names choose before labels, and a set with fewer spans chooses earlier. Thus "hot dog" precedes "dog", and "man"
    precedes "person".
    """
    assigned_spans: dict[int, _Span] = {}
    for set_index in sorted(spans_by_set, key=lambda index: (not names[index], len(spans_by_set[index]))):
        for start, end in spans_by_set[set_index]:
            if all(end <= other_start or other_end <= start for other_start, other_end in assigned_spans.values()):
                assigned_spans[set_index] = (start, end)
                break
    return set(assigned_spans)
