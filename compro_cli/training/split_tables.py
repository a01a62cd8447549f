"""Writes grounded captions as the train, val and test tables that `prepare` and `align` produce."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from compro_cli.datasets.common import SPLITS, GroundedCaption
from compro_cli.errors import ComproError
from compro_cli.formats.manifests import LengthLevels
from compro_cli.signals.registry import build_control_schema, create_structure_signals

TABLE_FILE_NAMES = {split: f"{split}.parquet" for split in SPLITS}
_CELL_TYPES = {
    "image_id": pa.string(),
    "regions": pa.list_(pa.list_(pa.int32())),
    "boxes": pa.list_(pa.list_(pa.list_(pa.float32()))),
    "image_size": pa.list_(pa.int32()),
    "labels": pa.list_(pa.string()),
}
_REFERENCE_SCHEMA = pa.schema({"reference": pa.string(), "spans": pa.list_(pa.list_(pa.int32()))})
_ROW_GROUP_SIZE = 8192


def write_split_tables(
    captions: Iterable[GroundedCaption],
    cell_names: Iterable[str],
    paths_by_split: Mapping[str, Path],
    length_levels: LengthLevels,
) -> dict[str, int]:
    """Write `captions`, whose cells have `cell_names`, with their length and tense. Return {split: row count}."""
    signals = create_structure_signals(length_levels.ranges)
    cell_fields = [pa.field(name, _CELL_TYPES[name]) for name in cell_names]
    schema = pa.schema([*cell_fields, *build_control_schema(signals), *_REFERENCE_SCHEMA])
    with ExitStack() as stack:
        writers = {
            split: stack.enter_context(closing(_SplitWriter(path, schema))) for split, path in paths_by_split.items()
        }
        for caption in captions:
            row = caption.cells | {"reference": caption.text, "spans": caption.spans}
            for signal in signals:
                row |= signal.infer_control(caption.text)
            writers[caption.split].write_row(row)
        for writer in writers.values():
            writer.write_row_group()
    return {split: writer.row_count for split, writer in writers.items()}


def format_row_counts(row_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{row_count} {split}" for split, row_count in row_counts.items())


class _SplitWriter:
    """Writes rows to the Parquet file `path`, one row group at a time."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.row_count = 0
        self._writer = pq.ParquetWriter(path, schema)
        self._pending_rows: list[dict[str, Any]] = []

    def write_row(self, row: dict[str, Any]) -> None:
        self.row_count += 1
        self._pending_rows.append(row)
        if len(self._pending_rows) == _ROW_GROUP_SIZE:
            self.write_row_group()

    def write_row_group(self) -> None:
        """Write the buffered rows. `close` does not write them, because it also runs after an error."""
        try:
            self._writer.write_table(pa.Table.from_pylist(self._pending_rows, self._writer.schema))
        except pa.ArrowException as error:
            raise ComproError(f"the annotations contain a value of the wrong type: {error}") from error
        self._pending_rows.clear()

    def close(self) -> None:
        self._writer.close()
