"""Recomputes the compliance columns of a stored caption, from its text and the controls in its row."""

from collections.abc import Collection
from typing import Any

from compro_cli.errors import RowError
from compro_cli.formats.manifests import LengthRanges
from compro_cli.progress import log
from compro_cli.signals.compliance import (
    CHECK_COLUMNS,
    COMPLIANT_COLUMN,
    WORDING_COLUMN,
    is_compliant,
    measure_compliance,
)
from compro_cli.signals.constraints import parse_text_constraints
from compro_cli.signals.length import LengthSignal
from compro_cli.signals.region_names import parse_set_labels, parse_set_names
from compro_cli.signals.region_scores import RegionCompliance, measure_region_compliance
from compro_cli.signals.regions import RegionSignal, count_region_sets, is_order_required
from compro_cli.signals.registry import create_structure_signals
from compro_cli.signals.request import Controls, RegionControl
from compro_cli.tables.cells import Row, is_blank, parse_boolean_cell, parse_integer, parse_list_cell


class ComplianceChecker:
    """A stored result is used only where the row lacks what is needed to recompute it."""

    def __init__(self, length_ranges: LengthRanges, signal_names: Collection[str]) -> None:
        """`signal_names` are the signals that the caption job used."""
        self._structure_signals = create_structure_signals(length_ranges, signal_names)
        self._mismatched_columns: set[str] = set()

    def measure_row(self, row: Row, caption: str, column_names: Collection[str]) -> dict[str, Any]:
        """Return the check columns, `regions_named` and `compliant`. `column_names` are those of the row's table."""
        # An output of version 0.2 has no text constraints, so columns with their names only passed through.
        has_text_constraints = WORDING_COLUMN in column_names or "finish_reason" not in column_names
        controls = Controls(text=parse_text_constraints(row)) if has_text_constraints else Controls()
        signals = []
        for signal in self._structure_signals:
            control = None if _is_signal_off(row, signal.compliance_column, column_names) else signal.parse_row(row)
            if control is not None:
                controls = signal.replace_control(controls, control)
                signals.append(signal)
        scores = measure_compliance(caption, controls, signals)
        if uses_regions(row, column_names):
            scores |= measure_row_regions(row, caption)._asdict()
        for column in CHECK_COLUMNS:
            stored_result = parse_boolean_cell(row, column)
            if scores.get(column) is None:
                scores[column] = stored_result
            elif stored_result not in (None, scores[column]):
                self.warn_of_mismatch(column, "--levels" if column == LengthSignal.compliance_column else None)
        scores[COMPLIANT_COLUMN] = is_compliant(scores)
        return scores

    def warn_of_mismatch(self, column: str, option: str | None) -> None:
        """Warn, once per `column`, that its stored value is not the recomputed one, which `option` may explain."""
        if column not in self._mismatched_columns:
            self._mismatched_columns.add(column)
            remedy = f"; if the table was not edited, check {option}" if option else ", which is used"
            log.warning("the stored %s differs from the recomputed value%s", column, remedy)


def uses_regions(row: Row, column_names: Collection[str]) -> bool:
    """Return False if the caption job recorded that it applied no region set to `row`."""
    return not _is_signal_off(row, "region_order", column_names)


def measure_row_regions(row: Row, caption: str, control: RegionControl | None = None) -> RegionCompliance:
    """Return whether `caption` names the sets of `row`. `control`, parsed with features, adds stored labels."""
    set_count = count_region_sets(row)
    if not set_count:
        return RegionCompliance([], None)
    if control:
        names = control.restore_input_order(control.names)
        labels = control.restore_input_order(control.labels)
    else:
        names = parse_set_names(row, set_count)
        labels = parse_set_labels(row, set_count) or [""] * set_count
    for index in list_skipped_sets(row, set_count):
        names[index] = ""
        labels[index] = ""
    regions_named, regions_ok = measure_region_compliance(caption, names, labels, is_order_required(row))
    for index, stored_result in enumerate(_parse_stored_regions_named(row, set_count)):
        if regions_named[index] is None and stored_result is not None:
            # The caption job judged this set, and its position among the others, by a stored label.
            regions_named[index] = stored_result
            is_stored_ok = parse_boolean_cell(row, RegionSignal.compliance_column) is not False
            regions_ok = regions_ok is not False and stored_result and is_stored_ok
    return RegionCompliance(regions_named, regions_ok)


def list_skipped_sets(row: Row, set_count: int) -> list[int]:
    """Return the indices of the sets that the stored `region_order` of `row` omits, as their names were skipped."""
    used_indices = {parse_integer(value, "region_order") for value in parse_list_cell(row, "region_order")}
    return [index for index in range(set_count) if used_indices and index not in used_indices]


def _is_signal_off(row: Row, output_column: str, column_names: Collection[str]) -> bool:
    return output_column in column_names and is_blank(row, output_column)


def _parse_stored_regions_named(row: Row, set_count: int) -> list[bool | None]:
    """Return the `regions_named` cell, or [] if it does not have one value for each of `set_count` sets."""
    values = parse_list_cell(row, "regions_named")
    if not all(value is None or isinstance(value, bool) for value in values):
        raise RowError("regions_named has a value that is not true, false or null")
    return values if len(values) == set_count else []
