"""The corpus that `score` measures: captions with pooled references, compliance results and the signature."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from compro_cli.errors import ComproError, RowError
from compro_cli.evaluation.caption_table import CaptionRecord, CaptionTable
from compro_cli.evaluation.references import ReferenceIndex
from compro_cli.formats.manifests import LengthRanges
from compro_cli.metrics.aggregate import EvaluationItem
from compro_cli.progress import JobStats, log
from compro_cli.signals.base import StructureSignal
from compro_cli.signals.compliance import CHECK_COLUMNS, COMPLIANT_COLUMN
from compro_cli.signals.constraints import CONSTRAINT_COLUMNS
from compro_cli.signals.regions import RegionSignal
from compro_cli.signals.registry import SIGNALS
from compro_cli.tables.cells import Row, is_blank, parse_image_id, parse_list_cell, parse_text_list_cell
from compro_cli.tables.readers import Table
from compro_cli.tables.text_parsers import unwrap_record


class ReferencePooling(StrEnum):
    """Which rows share their references."""

    NONE = "none"  # No rows, as in ComPro.
    CONTROL = "control"  # Rows with the same image and region sequence, as in Show, Control and Tell.
    IMAGE = "image"  # Rows with the same image.


class _CaptionKey(NamedTuple):
    """Rows with equal keys are scored as one caption."""

    pool_key: Hashable
    controls: str
    caption: str


class Corpus:
    def __init__(self, pool: ReferencePooling, references: Path | Table | None) -> None:
        """If `references` is not None, it replaces the `reference` column of every table."""
        self.stats = JobStats()
        self._reference_index = None if references is None else ReferenceIndex(references, self.stats)
        self._pool = pool
        self._references_by_pool: dict[Hashable, list[str]] = defaultdict(list)
        self._caption_keys: dict[_CaptionKey, None] = {}  # An ordered set.
        self._results_by_column: dict[str, list[bool]] = defaultdict(list)
        self._table_length_ranges: list[LengthRanges] = []
        self._shards: set[str] = set()
        self._uncaptioned_count = 0
        self._blank_count = 0

    def add_table(self, table: Table, source_name: str, length_ranges: LengthRanges | None) -> None:
        """Add `table`, recording its invalid rows in `stats`. `length_ranges` overrides its metadata."""
        caption_table = CaptionTable(table, length_ranges)
        self._table_length_ranges.append(caption_table.length_ranges)
        self._shards.update(metadata["shard"] for metadata in table.run_metadata if "shard" in metadata)
        for row_index, record in caption_table.iterate_records():
            try:
                self._add_record(unwrap_record(record))
            except RowError as error:
                self.stats.record_error(f"{source_name}, row {row_index}: {error}")

    def check_completeness(self) -> None:
        """Raise ComproError if there are no captions. Warn of failed rows, blank captions and missing shards."""
        if not self.stats.success_count:
            raise ComproError("the tables have no caption to score; expected at least one valid row")
        if self._uncaptioned_count:
            log.warning("skipping %d rows that have an error and no caption", self._uncaptioned_count)
        if self._blank_count:
            log.warning("%d rows have a blank caption, which is scored as zero words", self._blank_count)
        for shard_count in {int(shard.partition("/")[2]) for shard in self._shards}:
            expected_shards = [f"{index}/{shard_count}" for index in range(shard_count)]
            missing_shards = [shard for shard in expected_shards if shard not in self._shards]
            if missing_shards:
                log.warning("these shards are missing: %s", ", ".join(missing_shards))

    def build_items(self) -> list[EvaluationItem]:
        """Return each caption that has references, with all the references of its pool."""
        return [EvaluationItem(key.caption, self._references_by_pool[key.pool_key]) for key in self._caption_keys]

    def compute_compliance_scores(self) -> dict[str, float | None]:
        """Return the percentage of captions that pass each check, and all checks, or None if no row has the check."""
        metric_by_column = {
            signal.compliance_column: signal.metric or f"{signal.name}_precision"
            for signal in SIGNALS.values()
            if issubclass(signal, StructureSignal)
        }
        scores = {}
        for column in CHECK_COLUMNS:
            results = self._results_by_column[column]
            scores[metric_by_column.get(column, column)] = 100 * fmean(results) if results else None
        has_checks = any(score is not None for score in scores.values())
        scores[COMPLIANT_COLUMN] = 100 * fmean(self._results_by_column[COMPLIANT_COLUMN]) if has_checks else None
        return scores

    def format_signature(self, is_tokenized: bool, word_vectors_path: Path | None) -> str:
        """Return the row counts, versions and settings that the scores depend on, as `key:value|key:value`."""
        fields = {
            "compro": version("compro"),
            "rows": self.stats.success_count,
            "skipped": self._uncaptioned_count + self.stats.error_count,
            "with-references": len(self._caption_keys),
            "pool": self._pool,
            "tokens": "as-given" if is_tokenized else "ptb-lower",
            "tagger": f"HanTa-{version('HanTa')}",
            "vectors": word_vectors_path.name if word_vectors_path else "packaged",
            "levels": ";".join(sorted(set(map(_format_ranges, self._table_length_ranges)))),
        }
        return "|".join(f"{key}:{value}" for key, value in fields.items())

    def _add_record(self, record: CaptionRecord) -> None:
        if record.caption is None:
            self._uncaptioned_count += 1
            return
        if self._reference_index:
            references = self._reference_index.find_references(record.cells)
        else:
            references = parse_text_list_cell(record.cells, "reference")
        if references:
            key = self._build_caption_key(record.cells, record.caption)
            pooled_references = self._references_by_pool[key.pool_key]
            known_references = set(pooled_references)
            pooled_references.extend(reference for reference in references if reference not in known_references)
            self._caption_keys[key] = None
        for column in (*CHECK_COLUMNS, COMPLIANT_COLUMN):
            if record.scores[column] is not None:
                self._results_by_column[column].append(record.scores[column])
        if not record.caption.strip():
            self._blank_count += 1
        self.stats.success_count += 1

    def _build_caption_key(self, row: Row, caption: str) -> _CaptionKey:
        if self._pool is ReferencePooling.NONE:
            # The number of rows added so far is unique to this row, so the row is alone in its pool.
            return _CaptionKey(self.stats.success_count, "", caption)
        image_id = parse_image_id(row)
        if self._pool is ReferencePooling.CONTROL:
            # Beside boxes or regions, `mention` only names the sets.
            region_columns = [column for column in RegionSignal.columns if not is_blank(row, column)]
            region_sequence = _serialize_cells(row, region_columns[:1])
            return _CaptionKey((image_id, region_sequence), region_sequence, caption)
        signal_columns = [column for signal in SIGNALS.values() for column in signal.columns]
        return _CaptionKey(image_id, _serialize_cells(row, [*signal_columns, *CONSTRAINT_COLUMNS]), caption)


def _serialize_cells(row: Row, columns: Iterable[str]) -> str:
    """Return the `columns` of `row` as a canonical string, which does not depend on the table's format."""
    cells = {column: _parse_cell_values(row, column) for column in columns if not is_blank(row, column)}
    # Parsing integers as floats gives 3 and 3.0 the same representation.
    normalized_cells = json.loads(json.dumps(cells, default=str), parse_int=float)
    return json.dumps(normalized_cells).lower()


def _parse_cell_values(row: Row, column: str) -> list[Any]:
    return [row[column]] if column == "prefix" else parse_list_cell(row, column)  # A prefix may start with "[".


def _format_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    return ",".join(f"{min_words}-{max_words}" for min_words, max_words in ranges)
