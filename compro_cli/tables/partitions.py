"""Hive-partitioned Parquet, as Spark writes it: a directory named `tense=v` adds the column `tense` to its files.

`pyarrow.dataset` reads this layout too, but its peak memory grows with the row group size, even with readahead and
pre-buffering disabled. On two files of one 100 MB row group each, pyarrow 27 allocates 230 MB with `Dataset.to_batches`
and 29 MB with `ParquetFile.iter_batches`. The reader therefore uses the latter, with the functions of this module.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from compro_cli.errors import ComproError
from compro_cli.storage.files import list_visible_files
from compro_cli.tables.formats import SUFFIXES_BY_FORMAT, TableFormat

Partition = dict[str, str]  # {column name: value} from the directory names above a file.

_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PARQUET_MAGIC = b"PAR1"
# Hive writes parts without a suffix. Other writers end them in a number or a codec. A .bak or .tmp file is no part.
_PART_SUFFIX_PATTERN = re.compile(r"(\.(c?\d+|gz|gzip|snappy|zstd?))?")
# These formats keep deleted rows in their Parquet files, and list the current files in a log.
_TABLE_FORMAT_BY_LOG_PATTERN = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def find_partitioned_files(path: Path) -> dict[Path, Partition]:
    """Return {file path: partition} for the Parquet file or directory `path`, with parts in numeric order."""
    if path.is_file():
        return {path: {}}
    partitions = {}
    for file_path in list_visible_files(path):
        names = file_path.relative_to(path).parts
        # Spark writes uncommitted files to `_temporary`. A partition column may also start with an underscore.
        if not any(name.startswith("_") and "=" not in name for name in names) and _is_parquet_part(file_path):
            assignments = (name.split("=", 1) for name in names[:-1] if "=" in name)
            partitions[file_path] = {unquote(column): unquote(value) for column, value in assignments}
    _reject_transaction_logs(path, partitions)
    return partitions


def _is_parquet_part(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES_BY_FORMAT[TableFormat.PARQUET]:
        return True
    if not _PART_SUFFIX_PATTERN.fullmatch(suffix):
        return False
    with path.open("rb") as file:
        return file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def _reject_transaction_logs(root: Path, file_paths: Iterable[Path]) -> None:
    """Raise ComproError if one of `file_paths`, which are below `root`, belongs to a table with a transaction log."""
    directories = {root / parent for file_path in file_paths for parent in file_path.relative_to(root).parents}
    # `root` may be a partition of such a table, or Iceberg's data directory.
    ancestor = root.resolve()
    while "=" in ancestor.name or ancestor.name == "data":
        ancestor = ancestor.parent
        directories.add(ancestor)
    for directory in sorted(directories):
        for log_pattern, format_name in _TABLE_FORMAT_BY_LOG_PATTERN.items():
            if any(directory.glob(log_pattern)):
                raise ComproError(
                    f"{directory} has {log_pattern}, so its files may contain deleted rows; "
                    f"export this {format_name} table to plain Parquet"
                )


def unify_file_schemas(file_schemas: list[pa.Schema], partitions: Iterable[Partition]) -> pa.Schema:
    """Return the union of `file_schemas`, followed by a string field for each other column of `partitions`."""
    schema = pa.unify_schemas(file_schemas, promote_options="permissive")
    fields = [
        field if all(field.name in file_schema.names for file_schema in file_schemas) else field.with_nullable(True)
        for field in schema
    ]
    partition_columns = dict.fromkeys(column for partition in partitions for column in partition)
    fields += [pa.field(column, pa.string()) for column in partition_columns if column not in schema.names]
    return pa.schema(fields)


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema, partition: Partition) -> pa.RecordBatch:
    """Cast `batch` to `schema`, filling each missing column with its value in `partition`, or with nulls."""
    arrays = []
    for field in schema:
        if field.name in batch.schema.names:
            array = batch[field.name]
        else:
            value = partition.get(field.name)
            array = pa.repeat(None if value == _NULL_PARTITION_VALUE else value, len(batch))
        arrays.append(array if array.type == field.type else array.cast(field.type))
    return pa.record_batch(arrays, schema)
