"""The region signal: the region sets to mention, and their order."""

from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa

from compro_cli.errors import RowError
from compro_cli.features.boxes import list_box_set_values
from compro_cli.features.image_features import EMPTY_LABEL, MAX_REGIONS, ImageFeatures, RegionOrigin
from compro_cli.signals.base import Signal
from compro_cli.signals.region_boxes import match_boxes
from compro_cli.signals.region_names import locate_names, parse_set_labels, parse_set_names
from compro_cli.signals.region_scores import compute_noun_scores, measure_region_compliance
from compro_cli.signals.request import Controls, RegionControl
from compro_cli.tables.cells import Row, parse_boolean_cell, parse_integer, parse_list_cell
from compro_cli.text.vectors import WordVectors

MAX_SETS = 20


class RegionSignal(Signal[RegionControl]):
    name = "regions"
    columns = ("regions", "boxes", "mention")
    option_columns = ("image_size", "ordered", "labels")
    compliance_column = "regions_ok"
    score_columns: ClassVar = {
        "regions_named": pa.list_(pa.bool_()),
        "regions_ok": pa.bool_(),
        "region_nw": pa.float64(),
        "region_iou": pa.float64(),
        "region_match": pa.float64(),
        "region_order": pa.list_(pa.int32()),
    }

    def parse_control(self, row: Row, image: ImageFeatures) -> RegionControl | None:
        set_count = count_region_sets(row)
        if not set_count:
            return None
        names = parse_set_names(row, set_count)
        sets, min_box_iou = self._select_regions(row, names, image)
        control = RegionControl(
            sets,
            labels=parse_set_labels(row, set_count) or [_get_stored_label(indices, image) for indices in sets],
            min_box_iou=min_box_iou,
            names=names if any(names) else None,
            requires_order=is_order_required(row),
            skipped_set_count=sets.count([]),
        )
        if control.skipped_set_count == set_count:
            return None
        if control.skipped_set_count:
            control = control.reorder_sets([index for index, indices in enumerate(sets) if indices])
        return control if control.requires_order or len(control.sets) == 1 else self._prepare_for_sorter(control)

    def _select_regions(self, row: Row, names: list[str], image: ImageFeatures) -> tuple[list[list[int]], float | None]:
        """Return the regions of each set, with [] for a skipped name, and the lowest IoU if `row` has boxes."""
        options = self.context.region_options
        min_box_iou = None
        if parse_list_cell(row, "regions"):
            sets = [_parse_region_indices(value, image) for value in parse_list_cell(row, "regions")]
        elif parse_list_cell(row, "boxes"):
            sets, min_box_iou = match_boxes(row, image, options)
        elif all(names):
            sets = locate_names(names, image, options.missing_mention)
        else:
            raise RowError(f"mention has no name at index {names.index('')}; an unnamed set needs boxes or regions")
        sets = [list(dict.fromkeys(region_indices)) for region_indices in sets]
        region_count = sum(map(len, sets))
        if region_count > MAX_REGIONS:
            raise RowError(f"the row's sets have {region_count} regions in total; the limit is {MAX_REGIONS}")
        return sets, min_box_iou

    def _prepare_for_sorter(self, control: RegionControl) -> RegionControl:
        if not self.context.has_sorter:
            raise RowError("ordered is false, but this model has no sorting network; list the sets in order")
        # A canonical order makes even the rounding independent of the order in which the row lists its sets.
        sets = [sorted(region_indices) for region_indices in control.sets]
        sort_keys = list(zip(sets, control.names or [""] * len(sets), strict=True))
        canonical_order = sorted(range(len(sets)), key=sort_keys.__getitem__)
        return replace(control, sets=sets).reorder_sets(canonical_order, is_ordered=False)

    def get_control(self, controls: Controls) -> RegionControl | None:
        return controls.regions

    def replace_control(self, controls: Controls, control: RegionControl | None) -> Controls:
        return replace(controls, regions=control)

    def score_caption(self, control: RegionControl | None, caption: str) -> dict[str, Any]:
        if control is None:
            return {}
        names = control.restore_input_order(control.names)
        labels = control.restore_input_order(control.labels)
        scores = measure_region_compliance(caption, names, labels, control.requires_order)._asdict()
        scores["region_match"] = control.min_box_iou
        scores["region_order"] = control.input_indices
        set_names = [names[index] or labels[index] for index in control.input_indices]
        if all(set_names):
            word_vectors = self.context.word_vectors or WordVectors.load_packaged()
            scores["region_nw"], scores["region_iou"] = compute_noun_scores(caption, set_names, word_vectors)
        return scores


def count_region_sets(row: Row) -> int:
    """Return the number of region sets that `row` lists, which is 0 if the signal is off."""
    index_set_count = len(parse_list_cell(row, "regions"))
    box_set_count = len(list_box_set_values(row))
    if index_set_count and box_set_count:
        raise RowError("give only one of regions and boxes")
    set_count = index_set_count or box_set_count or len(parse_list_cell(row, "mention"))
    if set_count > MAX_SETS:
        raise RowError(f"the row has {set_count} region sets; the limit is {MAX_SETS}")
    return set_count


def is_order_required(row: Row) -> bool:
    return parse_boolean_cell(row, "ordered") is not False


def _parse_region_indices(value: Any, image: ImageFeatures) -> list[int]:
    region_indices = [parse_integer(item, "regions") for item in (value if isinstance(value, list) else [value])]
    if not region_indices:
        raise RowError("regions has an empty set; expected at least one region in each set")
    region_count = len(image.features)
    for region_index in region_indices:
        if not 0 <= region_index < region_count:
            raise RowError(
                f"regions has index {region_index}; image_id {image.image_id!r} has regions 0 to {region_count - 1}"
            )
    return region_indices


def _get_stored_label(region_indices: list[int], image: ImageFeatures) -> str:
    """Return the label of a set's first region. That of a table's box is ignored, as another row may have given it."""
    if not image.labels or not region_indices or image.get_origin(region_indices[0]) is RegionOrigin.BOX:
        return EMPTY_LABEL
    return image.labels[region_indices[0]].strip()
