"""Chunks of a few hundred rows: the unit in which tables are read, captioned and written."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from compro_cli.errors import RowError
from compro_cli.tables.arrow_values import convert_array
from compro_cli.tables.messages import format_value
from compro_cli.tables.schema_inference import build_column_array
from compro_cli.tables.text_parsers import Record

# Rows from Parquet remain in Arrow, so that every column type reaches the output unchanged.
RowBatch: TypeAlias = pa.RecordBatch | list[Record]


def normalize_column_name(column: str) -> str:
    """Convert `column` to lowercase snake case: "Max Words" becomes "max_words"."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


@dataclass(frozen=True, slots=True)
class Chunk:
    row_indices: Sequence[int]  # The index of each row in the table.
    rows: RowBatch

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def column_names(self) -> list[str]:
        if isinstance(self.rows, list):
            return list(dict.fromkeys(name for record in self.to_records() for name in record))
        return self.rows.schema.names

    def select_rows(self, offsets: list[int]) -> "Chunk":
        """Return the rows at `offsets`, in that order. Offsets are relative to this chunk, and may repeat."""
        if offsets == list(range(len(self))):
            return self
        row_indices = [self.row_indices[offset] for offset in offsets]
        if isinstance(self.rows, list):
            return Chunk(row_indices, [self.rows[offset] for offset in offsets])
        # `take` has no kernel for some types, such as the string views of polars.
        slices = [self.rows.slice(offset, 1) for offset in offsets]
        return Chunk(row_indices, pa.concat_batches(slices or [self.rows.slice(0, 0)]))

    def select_cells(self, columns: Collection[str]) -> list[Record]:
        """Return the non-empty cells of each row whose normalized column name is in `columns`, keyed by that name."""
        normalized_names = {
            name: normalize_column_name(name) for name in self.column_names if normalize_column_name(name) in columns
        }
        records = self.rows if isinstance(self.rows, list) else _convert_batch(self.rows.select(list(normalized_names)))
        return [_rename_cells(record, normalized_names) for record in records]

    def to_records(self) -> list[dict[str, Any]]:
        """Return each row as a dictionary, which is empty for a row that could not be parsed."""
        if isinstance(self.rows, list):
            return [{} if isinstance(record, RowError) else record for record in self.rows]
        return _convert_batch(self.rows)

    def to_arrays(self, schema: pa.Schema) -> list[pa.Array]:
        """Return one array for each field of `schema`, the schema of the chunk's table."""
        if not isinstance(self.rows, list):
            return self.rows.columns
        records = self.to_records()
        return [build_column_array([record.get(field.name) for record in records], field.type) for field in schema]


def _convert_batch(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        is_id_column = normalize_column_name(name) == "image_id"
        for record, value in zip(records, convert_array(array), strict=True):
            # Hive and Impala store strings as binary. In text outputs, an id must not become base64.
            record[name] = value.decode(errors="replace") if is_id_column and isinstance(value, bytes) else value
    return records


def _rename_cells(record: Record, normalized_names: dict[str, str]) -> Record:
    if isinstance(record, RowError):
        return record
    cells: dict[str, Any] = {}
    for name, value in record.items():
        if name not in normalized_names or value in (None, ""):
            continue
        column = normalized_names[name]
        first_value = cells.setdefault(column, value)
        if first_value is not value and first_value != value:
            return RowError(
                f"two columns set {column}, to {format_value(first_value)} and {format_value(value)}; remove one"
            )
    return cells
