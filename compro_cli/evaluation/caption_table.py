"""Reads a table of captions, from compro or another system, with the settings of the job that wrote it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from compro_cli.errors import ComproError, RowError
from compro_cli.evaluation.row_compliance import ComplianceChecker, uses_regions
from compro_cli.formats.manifests import LENGTH_LEVELS, LengthRanges
from compro_cli.progress import create_progress_bar
from compro_cli.signals.column_hints import warn_about_misnamed_columns
from compro_cli.signals.region_options import BoxFormat, MissingMention, RegionOptions
from compro_cli.signals.registry import SIGNALS, apply_row_defaults, get_control_columns
from compro_cli.signals.results import OUTPUT_COLUMNS
from compro_cli.tables.cells import Row, get_cell
from compro_cli.tables.chunk import normalize_column_name
from compro_cli.tables.readers import Table
from compro_cli.tables.text_parsers import unwrap_record

# For a table that records no region options. They reject no box or name that its caption job may have accepted.
_PERMISSIVE_REGION_OPTIONS = {"missing_mention": MissingMention.FORCE, "box_format": BoxFormat.XYXY, "min_box_iou": 0}


@dataclass(frozen=True, slots=True)
class CaptionRecord:
    cells: Row  # Includes the default controls of the caption job.
    caption: str | None  # None if the caption job recorded an error for the row.
    scores: dict[str, Any]  # {compliance column: recomputed value}. Empty without a caption.
    uses_regions: bool = False  # False if the caption job ignored or skipped all of the row's region sets.


class CaptionTable:
    def __init__(self, table: Table, length_ranges: LengthRanges | None = None, defaults: Row | None = None) -> None:
        """`length_ranges` and `defaults` override the metadata of `table`, which only compro's Parquet files have."""
        stored_ranges = _get_run_setting(table, "levels")
        stored_defaults = _get_run_setting(table, "defaults")
        self.length_ranges: LengthRanges = length_ranges or stored_ranges or LENGTH_LEVELS["flickr"].ranges
        self._table = table
        self.defaults = {**(stored_defaults or {}), **(defaults or {})}
        self.checker = ComplianceChecker(self.length_ranges, _list_used_signals(table))

    def resolve_region_options(self, overrides: Mapping[str, Any]) -> RegionOptions:
        """Return the caption job's region options: those of `overrides` that are not None, or else the recorded."""
        options: dict[str, Any] = dict(_PERMISSIVE_REGION_OPTIONS)
        for key in options:
            value = _get_run_setting(self._table, key) if overrides.get(key) is None else overrides[key]
            if value is not None:
                options[key] = value
        return RegionOptions(**options)

    def iterate_records(self) -> Iterator[tuple[int, CaptionRecord | RowError]]:
        """Yield (row index, record) for each row, with a RowError as the record of an invalid row."""
        input_columns = {*get_control_columns(), "caption", "reference"}
        selected_columns = input_columns.union(OUTPUT_COLUMNS.names, ["file_name"])
        checked_names: set[str] = set()
        with create_progress_bar("reading", "rows", self._table.row_count) as progress_bar:
            for chunk in self._table.iterate_chunks():
                warn_about_misnamed_columns(sorted(set(chunk.column_names) - checked_names), input_columns)
                checked_names.update(chunk.column_names)
                column_names = set(map(normalize_column_name, chunk.column_names))
                for row_index, row in zip(chunk.row_indices, chunk.select_cells(selected_columns), strict=True):
                    try:
                        yield row_index, self._parse_record(unwrap_record(row), column_names)
                    except RowError as error:
                        yield row_index, error
                progress_bar.update(len(chunk))

    def _parse_record(self, row: Row, column_names: set[str]) -> CaptionRecord:
        row = apply_row_defaults(row, self.defaults)
        has_caption = get_cell(row, "caption") is not None
        if not has_caption and get_cell(row, "error") is not None:
            return CaptionRecord(row, None, {})
        # `get_cell` strips whitespace, which would invalidate the offsets in the grounding column.
        caption = (row["caption"] or "") if has_caption else ""
        if not isinstance(caption, str):
            raise RowError(f"caption is {caption!r}; expected a string")
        scores = self.checker.measure_row(row, caption, column_names)
        return CaptionRecord(row, caption, scores, uses_regions(row, column_names))


def _list_used_signals(table: Table) -> list[str]:
    """Return the signals that any file of `table` was captioned with, or all signals if it does not record them."""
    signal_lists = [metadata.get("signals", SIGNALS) for metadata in table.run_metadata] or [SIGNALS]
    return [name for name in SIGNALS if any(name in signal_names for signal_names in signal_lists)]


def _get_run_setting(table: Table, key: str) -> Any:
    """Return the run metadata value for `key`, or None. Raise ComproError if the files of `table` disagree."""
    values = [metadata.get(key) for metadata in table.run_metadata]
    for value in values:
        if value != values[0]:
            raise ComproError(
                f"the table's files were captioned with different {key}, {values[0]} and {value}; "
                "pass them as separate files"
            )
    return values[0] if values else None
