"""Warnings for columns that were probably meant as controls, and would otherwise be ignored silently."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from compro_cli.progress import log
from compro_cli.signals.results import OUTPUT_COLUMNS
from compro_cli.tables.chunk import normalize_column_name

_MIN_SIMILARITY = 0.8
# {column: its names in other tools and datasets}
_SYNONYMS_BY_COLUMN = {
    "max_words": "length max_length max_len maxlen max_tokens max_new_tokens words num_words word_count word_limit",
    "min_words": "min_length min_len minlen min_tokens min_new_tokens",
    "length_level": "length level",
    "max_chars": "max_length max_len maxlen max_characters char_limit character_limit",
    "tense": "verb_form verb_tense",
    "prefix": "prompt starts_with start_with",
    "banned_words": "bad_words ban banned blacklist blocklist avoid exclude exclude_words forbidden_words",
    "regions": "region_ids region_indices region_sets",
    "boxes": "box bbox bboxes bounding_box bounding_boxes rect rects roi rois xyxy xywh",
    "mention": "object objects object_names names entities keywords force_words must_include required_words",
    "image_size": "img_size",
    "reference": "references ref refs caption captions sentences ground_truth gt gt_caption gt_captions target",
}


def warn_about_misnamed_columns(column_names: Iterable[str], known_columns: Collection[str]) -> None:
    """Log one warning for each of `column_names` that is a synonym or a misspelling of one of `known_columns`."""
    for name in dict.fromkeys(column_names):
        intended_columns = find_intended_columns(name, known_columns)
        if intended_columns:
            log.warning("the column %s has no effect; did you mean %s?", name, " or ".join(intended_columns))


def find_intended_columns(name: str, known_columns: Collection[str]) -> list[str]:
    """Return the `known_columns` that the column `name` may stand for, or [] if it is one of them or is unrelated."""
    column = normalize_column_name(name)
    # The table writers give the prefix `input_` to a column that has the name of an output column.
    if column in known_columns or column.startswith("input_"):
        return []
    intended_columns = [
        known_column
        for known_column, synonyms in _SYNONYMS_BY_COLUMN.items()
        if known_column in known_columns and column in synonyms.split()
    ]
    if intended_columns or column in OUTPUT_COLUMNS.names:
        return intended_columns
    # `image_id` is never ignored silently, and resembles common columns such as `image_url`.
    candidates = sorted(set(known_columns) - {"image_id"})
    return get_close_matches(column, candidates, 1, _MIN_SIMILARITY)
