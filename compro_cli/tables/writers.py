"""Writers that append result columns to input rows, in Parquet, a text format or memory."""

import csv
import gzip
import io
import json
import math
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from compro_cli.progress import log
from compro_cli.storage.write_errors import translate_write_errors
from compro_cli.tables.chunk import Chunk, normalize_column_name
from compro_cli.tables.formats import DELIMITER_BY_FORMAT, GZIP_SUFFIX, RUN_METADATA_KEY, TableFormat
from compro_cli.tables.formulas import escape_formula
from compro_cli.tables.readers import Table

ResultRows = list[dict[str, Any]]  # {result column: value} for each row of a chunk.

_ROW_GROUP_BYTES = 4 << 20
_GZIP_LEVEL = 6


class TableWriter(ABC):
    def __init__(self, result_schema: pa.Schema) -> None:
        self._result_schema = result_schema
        self._renamed_columns: dict[str, str] = {}

    @abstractmethod
    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        """Write each row of `chunk`, followed by the columns of the corresponding row of `results`."""

    def write_footer(self) -> None:
        """Mark the output as complete. Unlike `close`, this is not called after an error."""
        return

    def close(self) -> None:
        """Write any buffered rows."""
        return

    def _rename_input_columns(self, input_names: Collection[str]) -> list[str]:
        """Return `input_names`, with the prefix `input_` on each whose normalized form is a result column."""
        result_names = self._result_schema.names
        for name in input_names:
            if normalize_column_name(name) not in result_names:
                continue
            # A stream has no schema, so a later chunk may contain a column that collides with an earlier new name.
            new_name = self._renamed_columns.get(name, name)
            if new_name in input_names:
                new_name = f"input_{name}"
                while new_name in input_names:
                    new_name = f"input_{new_name}"
                self._renamed_columns[name] = new_name
                log.warning("the input column %s is renamed to %s", name, new_name)
        return [self._renamed_columns.get(name, name) for name in input_names]

    def _iterate_output_rows(self, chunk: Chunk, results: ResultRows) -> Iterator[dict[str, Any]]:
        input_names = chunk.column_names
        output_names = dict(zip(input_names, self._rename_input_columns(input_names), strict=True))
        for record, result in zip(chunk.to_records(), results, strict=True):
            input_cells = {output_names[name]: value for name, value in record.items()}
            yield input_cells | {name: result.get(name) for name in self._result_schema.names}


class ArrowWriter(TableWriter):
    """Buffers the rows in memory. `metadata` is stored as JSON in the schema of the output."""

    def __init__(self, input_schema: pa.Schema, result_schema: pa.Schema, metadata: dict[str, Any]) -> None:
        super().__init__(result_schema)
        output_names = self._rename_input_columns(input_schema.names)
        input_fields = [field.with_name(name) for field, name in zip(input_schema, output_names, strict=True)]
        self._input_schema = input_schema
        self._output_schema = pa.schema([*input_fields, *result_schema], {RUN_METADATA_KEY: json.dumps(metadata)})
        self._pending_batches: list[pa.RecordBatch] = []

    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        input_arrays = chunk.to_arrays(self._input_schema)
        result_arrays = pa.RecordBatch.from_pylist(results, self._result_schema).columns
        self._pending_batches.append(pa.record_batch(input_arrays + result_arrays, self._output_schema))

    def take_table(self) -> pa.Table:
        """Return the buffered rows, and clear the buffer."""
        table = pa.Table.from_batches(self._pending_batches, self._output_schema)
        self._pending_batches = []
        return table


class _ParquetWriter(ArrowWriter):
    def __init__(
        self, file: IO[bytes], input_schema: pa.Schema, result_schema: pa.Schema, metadata: dict[str, Any]
    ) -> None:
        super().__init__(input_schema, result_schema, metadata)
        self._writer = pq.ParquetWriter(file, self._output_schema)
        self._pending_bytes = 0

    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        super().write_chunk(chunk, results)
        self._pending_bytes += self._pending_batches[-1].nbytes
        if self._pending_bytes > _ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        with self._writer:
            self._write_row_group()

    def _write_row_group(self) -> None:
        self._writer.write_table(self.take_table())
        self._pending_bytes = 0


class _JsonLinesWriter(TableWriter):
    def __init__(self, file: IO[bytes], result_schema: pa.Schema) -> None:
        super().__init__(result_schema)
        self._file = file

    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        text = "".join(f"{_format_json(row)}\n" for row in self._iterate_output_rows(chunk, results))
        self._file.write(text.encode())
        self._file.flush()


class _JsonArrayWriter(TableWriter):
    """Writes one array, with one row per line."""

    def __init__(self, file: IO[bytes], result_schema: pa.Schema) -> None:
        super().__init__(result_schema)
        self._file = file
        self._separator = "\n"
        file.write(b"[")

    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        for row in self._iterate_output_rows(chunk, results):
            self._file.write(f"{self._separator}{_format_json(row)}".encode())
            self._separator = ",\n"
        self._file.flush()

    def write_footer(self) -> None:
        self._file.write(b"\n]\n")
        self._file.flush()


class _CsvWriter(TableWriter):
    def __init__(self, file: IO[bytes], input_schema: pa.Schema, result_schema: pa.Schema, delimiter: str) -> None:
        super().__init__(result_schema)
        self._file = file
        self._delimiter = delimiter
        self._column_names = self._rename_input_columns(input_schema.names) + result_schema.names
        self._write_rows([self._column_names])

    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        rows = self._iterate_output_rows(chunk, results)
        self._write_rows([[row.get(name) for name in self._column_names] for row in rows])

    def _write_rows(self, rows: list[list[Any]]) -> None:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._delimiter).writerows(map(_format_csv_cell, row) for row in rows)
        self._file.write(buffer.getvalue().encode())
        self._file.flush()


@contextmanager
def open_writer(
    path: Path | None, format: TableFormat, input_table: Table, result_schema: pa.Schema, metadata: dict[str, Any]
) -> Iterator[TableWriter]:
    """Open a writer for the columns of `input_table` followed by those of `result_schema`.

    It writes `format` to `path`, or to standard output if `path` is None. A text format is compressed if `path` ends
    in .gz. Only Parquet stores `metadata`.
    """
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdout.buffer
        if path is not None:
            file = stack.enter_context(path.open("wb"))
            if path.suffix.lower() == GZIP_SUFFIX and format is not TableFormat.PARQUET:
                # Without a file name and a timestamp in the header, equal tables give equal files.
                file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)))
        elif format is TableFormat.PARQUET:
            # An interrupted Parquet writer still writes a footer, so a consumer could not detect the missing rows.
            file = stack.enter_context(_spool_output(file))
        writer: TableWriter
        match format:
            case TableFormat.PARQUET:
                writer = _ParquetWriter(file, input_table.schema, result_schema, metadata)
            case TableFormat.CSV | TableFormat.TSV:
                writer = _CsvWriter(file, input_table.schema, result_schema, DELIMITER_BY_FORMAT[format])
            case TableFormat.JSONL:
                writer = _JsonLinesWriter(file, result_schema)
            case TableFormat.JSON:
                writer = _JsonArrayWriter(file, result_schema)
        yield stack.enter_context(closing(writer))
        writer.write_footer()


@contextmanager
def _spool_output(destination: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield a temporary file, and copy it to `destination` unless an exception is raised."""
    with tempfile.TemporaryFile() as file:
        with translate_write_errors(f"a temporary file in {tempfile.gettempdir()}"):
            yield file
        file.seek(0)
        shutil.copyfileobj(file, destination)


def _format_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_format_scalar)
    except ValueError:
        # JSON has no NaN or infinity. At any depth, the round trip replaces NaN with null and infinity with its name.
        text = json.dumps(value, default=_format_scalar)
        finite_value = json.loads(text, parse_constant=lambda name: None if name == "NaN" else name)
        return json.dumps(finite_value, ensure_ascii=False)


def _format_scalar(value: Any) -> str:
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _format_csv_cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict):
        return _format_json(value)
    return escape_formula(json.dumps(value) if isinstance(value, int | float) else _format_scalar(value))
