"""Chunked readers for tables in Parquet, text formats and memory."""

import codecs
import gzip
import io
import json
import shutil
import sys
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from compro_cli.errors import ComproError, RowError
from compro_cli.storage.files import STDIO, hash_file_contents, translate_decode_errors
from compro_cli.storage.write_errors import translate_write_errors
from compro_cli.tables.cells import parse_image_id
from compro_cli.tables.chunk import Chunk, RowBatch, normalize_column_name
from compro_cli.tables.csv_parser import parse_csv_lines
from compro_cli.tables.formats import DELIMITER_BY_FORMAT, RUN_METADATA_KEY, TableFormat, infer_table_format
from compro_cli.tables.image_ids import Shard
from compro_cli.tables.messages import format_value
from compro_cli.tables.partitions import conform_batch, find_partitioned_files, unify_file_schemas
from compro_cli.tables.schema_inference import infer_schema
from compro_cli.tables.text_parsers import (
    Record,
    parse_json_array,
    parse_json_lines,
    read_available_lines,
    unwrap_record,
)

DEFAULT_CHUNK_SIZE = 512
_MAX_SHARD_READ_ROWS = 1 << 16
_PARQUET_BUFFER_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_JSON_PEEK_BYTES = 4096
_STDIN_NAME = "standard input"


class Table(ABC):
    row_count: int | None = None  # None for a stream.
    file_paths: Collection[Path] = ()
    run_metadata: Sequence[dict[str, Any]] = ()  # The options of the runs that wrote the files, if they are stored.

    @abstractmethod
    def _read_batches(self, batch_size: int) -> Iterator[RowBatch]:
        """Yield all rows in order, in batches of at most `batch_size`."""

    @cached_property
    def schema(self) -> pa.Schema:
        """The Arrow schema. Unless the format declares one, it is inferred by reading the whole table."""
        return infer_schema(lambda: map(Chunk.to_records, self.iterate_chunks()))

    def iterate_chunks(self, chunk_size: int = DEFAULT_CHUNK_SIZE) -> Iterator[Chunk]:
        """Yield all rows in order, in non-empty chunks of at most `chunk_size`."""
        start_index = 0
        for rows in filter(len, self._read_batches(chunk_size)):
            yield Chunk(range(start_index, start_index + len(rows)), rows)
            start_index += len(rows)

    def iterate_cells(self, columns: Collection[str]) -> Iterator[Record]:
        """Yield the cells of each row in `columns`, as `Chunk.select_cells` returns them."""
        for chunk in self.iterate_chunks():
            yield from chunk.select_cells(columns)

    def iterate_shard_chunks(self, shard: Shard, chunk_size: int = DEFAULT_CHUNK_SIZE) -> Iterator[Chunk]:
        """Yield the rows whose image is in `shard`, in chunks of about `chunk_size`."""
        read_size = max(chunk_size, min(chunk_size * shard.count, _MAX_SHARD_READ_ROWS))
        for chunk in self.iterate_chunks(read_size):
            if shard.count > 1:
                shard_keys = map(_get_shard_key, chunk.select_cells({"image_id"}))
                chunk = chunk.select_rows([offset for offset, key in enumerate(shard_keys) if key in shard])
            if chunk:
                yield chunk

    def count_shard_rows(self, shard: Shard) -> int | None:
        """Return the number of rows in `shard`, or None for a stream."""
        if self.row_count is None or shard.count == 1:
            return self.row_count
        return sum(map(len, self.iterate_shard_chunks(shard)))

    def compute_fingerprint(self) -> str:
        return hash_file_contents(self.file_paths)


class ArrowTable(Table):
    """A table in memory."""

    def __init__(self, table: pa.Table, key_columns: Sequence[str] = ("image_id",), name: str = "the table") -> None:
        """`table` must have one of `key_columns`. Errors refer to it as `name`."""
        _require_column(key_columns, table.schema.names, name)
        self._table = table.combine_chunks()
        self.row_count = len(table)
        self.schema = table.schema.remove_metadata()
        self.run_metadata = _read_run_metadata([table.schema])

    def _read_batches(self, batch_size: int) -> Iterator[RowBatch]:
        return iter(self._table.to_batches(batch_size))


class _ParquetTable(Table):
    """A Parquet file, or a directory of Parquet files with optional Hive partitioning."""

    def __init__(self, path: Path, source_name: str, key_columns: Sequence[str]) -> None:
        self._source_name = source_name
        self._partitions = find_partitioned_files(path)
        self.file_paths = list(self._partitions)
        if not self.file_paths:
            raise ComproError(f"{source_name} contains no Parquet file")
        self.row_count = 0
        file_schemas = []
        with self._translate_read_errors():
            for file_path in self.file_paths:
                with _open_parquet_file(file_path) as file:
                    self.row_count += file.metadata.num_rows
                    file_schemas.append(file.schema_arrow)
            self.schema = unify_file_schemas(file_schemas, self._partitions.values())
        self.run_metadata = _read_run_metadata(file_schemas)
        _require_column(key_columns, self.schema.names, source_name)

    def _read_batches(self, batch_size: int) -> Iterator[RowBatch]:
        with self._translate_read_errors():
            for file_path, partition in self._partitions.items():
                with _open_parquet_file(file_path) as file:
                    for batch in file.iter_batches(batch_size, use_threads=False):
                        batch.validate(full=True)  # The reader does not check that strings are UTF-8.
                        yield conform_batch(batch, self.schema, partition)

    def compute_fingerprint(self) -> str:
        # Partition values are in directory names, which the content hash does not cover.
        partitions = dict.fromkeys(str(partition) for partition in self._partitions.values() if partition)
        return " ".join([super().compute_fingerprint(), *partitions])

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise ComproError(f"{self._source_name} cannot be read as Parquet: {error}") from error


class _TextTable(Table):
    """A text file, optionally in gzip. The constructor reads it once, to count its rows and check its columns."""

    def __init__(self, path: Path, source_name: str, table_format: TableFormat, key_columns: Sequence[str]) -> None:
        self._path = path
        self._source_name = source_name
        self._format = table_format
        self._key_columns = key_columns
        self.file_paths = [path]
        self.row_count = 0
        column_names: dict[str, None] = {}  # An ordered set.
        for chunk in self.iterate_chunks():
            self.row_count += len(chunk)
            column_names |= dict.fromkeys(chunk.column_names)
        if column_names:
            _require_column(key_columns, column_names, source_name)
        elif self.row_count:
            first_record = next(self._read_batches(1))[0]
            raise ComproError(f"{source_name} has no valid row: {first_record}")

    def _read_batches(self, batch_size: int) -> Iterator[RowBatch]:
        with translate_decode_errors(self._source_name), _open_decompressed(self._path, self._source_name) as file:
            yield from _batch_records(self._parse_records(file), batch_size)

    def _parse_records(self, file: IO[bytes]) -> Iterator[Record]:
        # The content selects the dialect, because 0.2.0 wrote JSON Lines to .json and commas to .tsv.
        head = file.read(_JSON_PEEK_BYTES)
        content_offset = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        file.seek(content_offset)
        delimiter = DELIMITER_BY_FORMAT.get(self._format)
        if delimiter is None and head[content_offset:].lstrip().startswith(b"["):
            yield from parse_json_array(file, self._source_name)
            return
        with io.TextIOWrapper(file, encoding="utf-8", newline="") as lines:
            if delimiter is None:
                yield from parse_json_lines(lines, self._source_name)
            else:
                yield from parse_csv_lines(lines, self._source_name, self._key_columns, delimiter)


class _StreamTable(Table):
    """JSON Lines on standard input. A batch holds only the available rows, so a slow producer gets timely results."""

    def _read_batches(self, batch_size: int) -> Iterator[RowBatch]:
        line_number = 1
        with translate_decode_errors(_STDIN_NAME):
            for lines in read_available_lines(sys.stdin.fileno()):
                yield from _batch_records(parse_json_lines(lines, _STDIN_NAME, line_number), batch_size)
                line_number += len(lines)


@contextmanager
def open_table(
    path: Path,
    format: TableFormat | None = None,
    stream: bool = False,
    required_column: str | Sequence[str] = "image_id",
) -> Iterator[Table]:
    """Open the file or Parquet directory `path`, or standard input if `path` is STDIO.

    Args:
        format: The format of a file or of standard input. The default is given by the suffix, or is JSON Lines.
        stream: Whether the caller reads the chunks once and never reads the schema. If so, JSON Lines on standard
            input is not copied to a temporary file.
        required_column: The column that the table must have, or several of which it must have one.
    """
    key_columns = [required_column] if isinstance(required_column, str) else required_column
    if path == STDIO and stream and format in (None, TableFormat.JSONL):
        yield _StreamTable()
    elif path == STDIO:
        with tempfile.TemporaryDirectory() as temporary_directory:
            temporary_path = Path(temporary_directory, "input")
            with translate_write_errors(temporary_path), temporary_path.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            yield _open_file(temporary_path, _STDIN_NAME, format or TableFormat.JSONL, key_columns)
    elif path.is_dir():
        yield _ParquetTable(path, str(path), key_columns)
    elif path.is_file():
        yield _open_file(path, str(path), format or infer_table_format(path), key_columns)
    else:
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise ComproError(f"{path} {problem}; expected a table, or - for standard input")


def _open_file(path: Path, source_name: str, table_format: TableFormat, key_columns: Sequence[str]) -> Table:
    if table_format is TableFormat.PARQUET:
        return _ParquetTable(path, source_name, key_columns)
    return _TextTable(path, source_name, table_format, key_columns)


def _read_run_metadata(schemas: list[pa.Schema]) -> list[dict[str, Any]]:
    stored_values = [(schema.metadata or {}).get(RUN_METADATA_KEY) for schema in schemas]
    return [json.loads(value) for value in stored_values if value]


def _open_parquet_file(path: Path) -> pq.ParquetFile:
    # By default, Spark's INT96 timestamps are read as nanoseconds, which overflow outside the years 1677 to 2262.
    return pq.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us")


@contextmanager
def _open_decompressed(path: Path, source_name: str) -> Iterator[IO[bytes]]:
    """Open `path` for reading, and decompress it if its content is gzip."""
    with path.open("rb") as file:
        is_compressed = file.peek().startswith(_GZIP_MAGIC)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_compressed else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ComproError(f"{source_name} is a truncated or corrupt gzip file: {error}") from error


def _require_column(key_columns: Sequence[str], column_names: Collection[str], source_name: str) -> None:
    if not any(normalize_column_name(name) in key_columns for name in column_names):
        raise ComproError(
            f"{source_name} has no {' or '.join(key_columns)} column; "
            f"its columns are {format_value(list(column_names))}"
        )


def _get_shard_key(record: Record) -> str:
    """Return the image id of `record`, or "" if it is invalid, so that exactly one shard reports the error."""
    try:
        return parse_image_id(unwrap_record(record))
    except RowError:
        return ""


def _batch_records(records: Iterator[Record], batch_size: int) -> Iterator[list[Record]]:
    while batch := list(islice(records, batch_size)):
        yield batch
