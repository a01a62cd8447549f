"""Control tables whose image ids are in another column. They are read as if they also had an `image_id` column."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from compro_cli.errors import RowError
from compro_cli.tables.chunk import RowBatch, normalize_column_name
from compro_cli.tables.formats import TableFormat
from compro_cli.tables.readers import ArrowTable, Table, open_table
from compro_cli.tables.text_parsers import Record

_ID_COLUMN = "image_id"
_DEFAULT_ID_COLUMNS = (_ID_COLUMN, "file_name")  # In order of preference.


@contextmanager
def open_control_table(
    source: Path | pa.Table, id_column: str | None = None, format: TableFormat | None = None, stream: bool = False
) -> Iterator[Table]:
    """Open `source` with the ids of `id_column`, which defaults to `image_id` and then to `file_name`.

    `format` and `stream` are as in `open_table`.
    """
    id_columns = _DEFAULT_ID_COLUMNS if id_column is None else (normalize_column_name(id_column),)
    if isinstance(source, Path):
        with open_table(source, format, stream, id_columns) as table:
            yield _IdColumnTable(table, id_columns)
    else:
        yield _IdColumnTable(ArrowTable(source, id_columns), id_columns)


class _IdColumnTable(Table):
    """`table`, preceded by an `image_id` column that copies the first of `id_columns` that it has."""

    def __init__(self, table: Table, id_columns: Sequence[str]) -> None:
        self._table = table
        self._id_columns = id_columns
        self.row_count = table.row_count
        self.file_paths = table.file_paths
        self.run_metadata = table.run_metadata

    @cached_property
    def schema(self) -> pa.Schema:
        schema = self._table.schema
        id_index = self._find_id_index(schema.names)
        if id_index is None:
            return schema
        fields = [schema.field(id_index), *schema]
        return pa.schema(map(pa.Field.with_name, fields, _list_output_names(schema.names)))

    def compute_fingerprint(self) -> str:
        return self._table.compute_fingerprint()

    def _read_batches(self, batch_size: int) -> Iterator[RowBatch]:
        for rows in self._table._read_batches(batch_size):
            if isinstance(rows, list):
                yield list(map(self._add_record_id, rows))
                continue
            id_index = self._find_id_index(rows.schema.names)
            yield rows if id_index is None else pa.record_batch([rows.column(id_index), *rows.columns], self.schema)

    def _add_record_id(self, record: Record) -> Record:
        if isinstance(record, RowError):
            return record
        names = list(record)
        id_index = self._find_id_index(names)
        if id_index is not None:
            return dict(zip(_list_output_names(names), [record[names[id_index]], *record.values()], strict=True))
        if _ID_COLUMN not in self._id_columns:
            return RowError(f"{self._id_columns[0]} is missing; --id-column names it as the id")
        return record

    def _find_id_index(self, names: list[str]) -> int | None:
        """Return the index in `names` of the column to copy, or None if there is none or it is `image_id` itself."""
        columns = list(map(normalize_column_name, names))
        id_column = next((column for column in self._id_columns if column in columns), _ID_COLUMN)
        return None if id_column == _ID_COLUMN else columns.index(id_column)


def _list_output_names(names: list[str]) -> list[str]:
    """Return `image_id` followed by `names`, with the prefix `input_` on an `image_id` among them."""
    output_names = [_ID_COLUMN]
    for name in names:
        output_name = name
        if normalize_column_name(name) == _ID_COLUMN:
            while output_name in names:
                output_name = f"input_{output_name}"
        output_names.append(output_name)
    return output_names
