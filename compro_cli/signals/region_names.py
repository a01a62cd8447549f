"""Parses a row's `mention`, and locates its names among the stored regions of its image."""

import textwrap
from collections import Counter

from compro_cli.errors import RowError
from compro_cli.features.image_features import ImageFeatures, RegionOrigin
from compro_cli.signals.region_options import MissingMention
from compro_cli.tables.cells import Row, parse_list_cell, parse_text_list_cell
from compro_cli.tables.messages import format_value
from compro_cli.text.synonyms import find_labels_for_name
from compro_cli.text.words import normalize_unicode

WHOLE_IMAGE_LABEL = "image"
_MAX_LABEL_LIST_LENGTH = 400  # In an error message.


def parse_set_names(row: Row, set_count: int) -> list[str]:
    """Return the `mention` of `row` as one name for each of `set_count` sets, with "" for an unnamed set."""
    values = parse_list_cell(row, "mention")
    if not values:
        return [""] * set_count
    if len(values) != set_count:
        raise RowError(
            f"mention has {len(values)} names for {set_count} region sets; expected one per set, "
            "with null for an unnamed set"
        )
    if not all(value is None or isinstance(value, str) for value in values):
        raise RowError(f"mention is {format_value(values)}; expected strings, or null for an unnamed set")
    return [(value or "").strip() for value in values]


def parse_set_labels(row: Row, set_count: int) -> list[str] | None:
    """Return the `labels` of `row`, one for each of `set_count` sets, or None if it has none."""
    labels = parse_text_list_cell(row, "labels")
    if labels and len(labels) != set_count:
        raise RowError(f"labels has {len(labels)} names for {set_count} region sets; expected one per set")
    return labels or None


def locate_names(names: list[str], image: ImageFeatures, missing_mention: MissingMention) -> list[list[int]]:
    """Return the regions of each of `names`, or [] for a name that is skipped.

    A name takes all of its regions. A repeated name takes one region per occurrence.
    """
    if image.labels is None and missing_mention is not MissingMention.FORCE:
        raise RowError(f"image_id {image.image_id!r} has no labels to mention; if it has class scores, give --classes")
    detected_labels = _get_labels_by_index(image, RegionOrigin.DETECTED)
    located_labels = _get_labels_by_index(image, RegionOrigin.LOCATED)
    keys = [normalize_unicode(name).casefold() for name in names]
    occurrence_counts = Counter(keys)
    sets = []
    for name_index, key in enumerate(keys):
        matches = _find_detections(key, detected_labels)
        matches = matches or [index for index, label in located_labels.items() if label == key]
        occurrence_index = keys[:name_index].count(key)
        region_indices = matches if occurrence_counts[key] == 1 else matches[occurrence_index : occurrence_index + 1]
        if not region_indices and missing_mention is MissingMention.ERROR:
            raise RowError(_describe_missing_name(names[name_index], occurrence_counts[key], len(matches), image))
        if not region_indices and missing_mention is MissingMention.FORCE:
            region_indices = _select_whole_image(image)
        sets.append(region_indices)
    return sets


def _get_labels_by_index(image: ImageFeatures, origin: RegionOrigin) -> dict[int, str]:
    return {index: label for index, label in enumerate(image.labels or ()) if image.get_origin(index) is origin}


def _find_detections(name: str, detected_labels: dict[int, str]) -> list[int]:
    region_indices = list(detected_labels)
    return [region_indices[offset] for offset in find_labels_for_name(name, list(detected_labels.values()))]


def _select_whole_image(image: ImageFeatures) -> list[int]:
    """Return the whole-image region, or all detections if the features have none."""
    detections = [index for index in range(len(image.features)) if image.get_origin(index) is RegionOrigin.DETECTED]
    if not detections:
        raise RowError(f"image_id {image.image_id!r} has no detected region; give boxes or regions beside mention")
    return [index for index in detections if image.labels and image.labels[index] == WHOLE_IMAGE_LABEL] or detections


def _describe_missing_name(name: str, occurrence_count: int, match_count: int, image: ImageFeatures) -> str:
    remedy = "Give boxes beside mention, or --missing-mention skip or force"
    if match_count:
        return (
            f"{format_value(name)} is mentioned {occurrence_count} times, but image_id {image.image_id!r} "
            f"has {match_count}. {remedy}"
        )
    labels = set(_get_labels_by_index(image, RegionOrigin.DETECTED).values()) - {WHOLE_IMAGE_LABEL}
    label_list = textwrap.shorten(", ".join(sorted(labels)), _MAX_LABEL_LIST_LENGTH, placeholder=" ...") or "none"
    return (
        f"mention has {format_value(name)}, which was not found in image_id {image.image_id!r}; "
        f"its labels are: {label_list}. {remedy}"
    )
