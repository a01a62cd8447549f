"""The content of the report: one ReportRow for each table row, and a summary of all rows."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from compro_cli.errors import RowError
from compro_cli.evaluation.caption_table import CaptionRecord
from compro_cli.evaluation.check_descriptions import describe_control, describe_regions
from compro_cli.evaluation.row_compliance import ComplianceChecker, list_skipped_sets, measure_row_regions
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import FeatureStore
from compro_cli.progress import JobStats
from compro_cli.signals.base import SignalContext
from compro_cli.signals.compliance import CHECK_COLUMNS
from compro_cli.signals.region_options import RegionOptions
from compro_cli.signals.region_scores import RegionCompliance
from compro_cli.signals.regions import RegionSignal, count_region_sets
from compro_cli.signals.request import RegionControl
from compro_cli.tables.cells import Row, get_cell, parse_image_id, parse_integer, parse_list_cell
from compro_cli.tables.image_ids import ImageIdResolver
from compro_cli.tables.text_parsers import unwrap_record

_REGION_MATCH_TOLERANCE = 0.01


class CaptionSegment(NamedTuple):
    text: str
    set_index: int | None = None  # The region set that the text is grounded in.


class RegionSet(NamedTuple):
    set_index: int
    name: str  # Its `mention`, or else its label, or else "".
    boxes: list[list[float]]  # (box_count, 4): xyxy in pixels.
    is_named: bool | None  # Whether the caption names the set. None if that cannot be judged.


class ComplianceCheck(NamedTuple):
    description: str
    is_compliant: bool


@dataclass(slots=True)
class ReportRow:
    row_index: int
    rank: int = 0  # Among the captions of one control row.
    image_id: str = ""  # As the table spells it.
    thumbnail_id: str | None = None  # The id of the image file that `image_id` resolves to.
    has_caption: bool = False
    segments: list[CaptionSegment] = field(default_factory=list)
    region_sets: list[RegionSet] = field(default_factory=list)
    image_size: list[float] | None = None  # The (width, height) that the boxes refer to; None for the image file's.
    checks: dict[str, ComplianceCheck] = field(default_factory=dict)  # By check name, such as "length".
    region_nw: float | None = None
    references: list[str] = field(default_factory=list)
    error: str | None = None


class ReportRowBuilder:
    def __init__(
        self,
        features: FeatureStore,
        image_resolver: ImageIdResolver,
        region_options: RegionOptions,
        checker: ComplianceChecker,
        stats: JobStats,
    ) -> None:
        """`features` supplies the boxes, `image_resolver` has the image files' ids, and `stats` records row errors."""
        # Consecutive rows often have the same image.
        self._read_image_features = lru_cache(maxsize=1)(features.read_image)
        self._image_resolver = image_resolver
        self._region_signal = RegionSignal(SignalContext(region_options=region_options))
        self._checker = checker
        self._stats = stats

    def build_row(self, row_index: int, record: CaptionRecord | RowError) -> ReportRow:
        """Return the ReportRow for `record`. After a RowError, it has the error and the fields parsed before it."""
        row = ReportRow(row_index)
        try:
            self._populate_row(row, unwrap_record(record))
        except RowError as error:
            # An error that is stored in the table was already reported by the caption job.
            if row.error is None:
                row.error = str(error)
                self._stats.record_error(f"row {row_index}: {error}")
        return row

    def _populate_row(self, row: ReportRow, record: CaptionRecord) -> None:
        cells = record.cells
        if record.caption is None:
            row.error = str(get_cell(cells, "error"))
        row.has_caption = record.caption is not None
        row.segments = [CaptionSegment(record.caption or "")]
        row.references = list(map(str, parse_list_cell(cells, "reference")))
        for column in CHECK_COLUMNS:
            if record.scores.get(column) is not None:
                name = _get_check_name(column)
                row.checks[name] = ComplianceCheck(describe_control(cells, name), record.scores[column])
        stored_row_index = get_cell(cells, "row")
        if stored_row_index is not None:
            row.row_index = parse_integer(stored_row_index, "row")
            row.rank = parse_integer(get_cell(cells, "rank") or 0, "rank")
        row.image_id = parse_image_id(cells)
        if record.caption is not None:
            image = self._read_image_features(row.image_id)
            if record.uses_regions:
                self._populate_regions(row, cells, record.caption, image)
        row.thumbnail_id = self._image_resolver.resolve_id(row.image_id)

    def _populate_regions(self, row: ReportRow, cells: Row, caption: str, image: ImageFeatures) -> None:
        control = self._region_signal.parse_control(cells, image)
        if count_region_sets(cells):
            row.checks.pop(RegionSignal.name, None)  # It was measured without the features.
        if control is None:
            if get_cell(cells, "grounding") is not None:
                raise RowError("the row has grounding but no region control; pass the --mention of its caption job")
            return
        stored_iou = _parse_score(cells, "region_match")
        if stored_iou and control.min_box_iou and abs(stored_iou - control.min_box_iou) > _REGION_MATCH_TOLERANCE:
            self._checker.warn_of_mismatch("region_match", "--box-format and --features")
        compliance = measure_row_regions(cells, caption, control)
        row.region_sets = _build_region_sets(cells, control, compliance, image)
        row.image_size = None if image.size is None else image.size.tolist()
        row.region_nw = _parse_score(cells, "region_nw")
        if compliance.regions_ok is not None:
            row.checks[RegionSignal.name] = ComplianceCheck(describe_regions(compliance), compliance.regions_ok)
        # A span shows where the model attended to a set, and not that the caption names it.
        unnamed_sets = {index for index, is_named in enumerate(compliance.regions_named) if is_named is False}
        row.segments = [
            CaptionSegment(segment.text) if segment.set_index in unnamed_sets else segment
            for segment in _split_caption(caption, parse_list_cell(cells, "grounding"))
        ]


def summarize_rows(rows: list[ReportRow]) -> dict[str, str]:
    """Return {label: formatted value} for the counts, the compliance rates and the mean region NW of `rows`."""
    error_count = sum(row.error is not None for row in rows)
    summary = {"rows": f"{len(rows):,}", "errors": f"{error_count:,}"}
    captioned_rows = [row for row in rows if row.has_caption]
    if any(row.checks for row in captioned_rows):
        results = [all(check.is_compliant for check in row.checks.values()) for row in captioned_rows]
        summary[f"compliant, of {len(results):,}"] = _format_percentage(results)
    for name in map(_get_check_name, CHECK_COLUMNS):
        results = [row.checks[name].is_compliant for row in rows if name in row.checks]
        if results:
            summary[f"{name} met, of {len(results):,}"] = _format_percentage(results)
    nw_scores = [row.region_nw for row in rows if row.region_nw is not None]
    if nw_scores:
        summary["mean region NW"] = f"{fmean(nw_scores):.2f}"
    return summary


def _format_percentage(results: list[bool]) -> str:
    """Format the fraction of true `results`, which rounds to 100% only if all are true."""
    return f"{1 if all(results) else min(fmean(results), 0.999):.1%}"


def _get_check_name(column: str) -> str:
    return column.removesuffix("_ok")


def _build_region_sets(
    cells: Row, control: RegionControl, compliance: RegionCompliance, image: ImageFeatures
) -> list[RegionSet]:
    """Return the sets that the caption job used, in the order of the input row."""
    names = control.restore_input_order(control.names)
    labels = control.restore_input_order(control.labels)
    skipped_indices = list_skipped_sets(cells, len(names))
    region_sets = []
    for index, region_indices in sorted(zip(control.input_indices, control.sets, strict=True)):
        if index not in skipped_indices:
            boxes = [] if image.boxes is None else image.boxes[region_indices].astype(float).round(1).tolist()
            region_sets.append(RegionSet(index, names[index] or labels[index], boxes, compliance.regions_named[index]))
    return region_sets


def _split_caption(caption: str, spans: list[Any]) -> list[CaptionSegment]:
    """Split `caption` at the grounding `spans`, into alternating ungrounded and grounded segments."""
    segments = []
    offset = 0
    for span in spans:
        fields = span if isinstance(span, dict) else {}
        set_index = parse_integer(fields.get("set"), "grounding.set")
        start = parse_integer(fields.get("start"), "grounding.start")
        end = parse_integer(fields.get("end"), "grounding.end")
        if not offset <= start <= end <= len(caption):
            raise RowError(f"grounding has the span {span}; expected {offset} <= start <= end <= {len(caption)}")
        segments.append(CaptionSegment(caption[offset:start]))
        segments.append(CaptionSegment(caption[start:end], set_index))
        offset = end
    return [*segments, CaptionSegment(caption[offset:])]


def _parse_score(cells: Row, column: str) -> float | None:
    value = get_cell(cells, column)
    if value is None:
        return None
    try:
        score = float(value)
    except (TypeError, ValueError):
        score = math.nan
    if not -1 <= score <= 1:
        raise RowError(f"{column} is {value!r}; expected a number from -1 to 1")
    return score
