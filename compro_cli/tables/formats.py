"""Table file formats and their file name suffixes."""

from enum import StrEnum
from pathlib import Path

from compro_cli.errors import ComproError

RUN_METADATA_KEY = b"compro"  # The Parquet metadata key under which a run stores its options as JSON.


class TableFormat(StrEnum):
    PARQUET = "parquet"
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TSV = "tsv"


class DatasetFormat(StrEnum):
    """The layouts of other tools, which only `caption` writes."""

    COCO = "coco"
    IMAGE_FOLDER = "imagefolder"
    TXT = "txt"


SUFFIXES_BY_FORMAT = {
    TableFormat.PARQUET: (".parquet", ".pq", ".parq"),
    TableFormat.JSONL: (".jsonl", ".ndjson"),
    TableFormat.JSON: (".json",),
    TableFormat.CSV: (".csv",),
    TableFormat.TSV: (".tsv",),
}
DELIMITER_BY_FORMAT = {TableFormat.CSV: ",", TableFormat.TSV: "\t"}
GZIP_SUFFIX = ".gz"


def find_table_format(path: Path) -> TableFormat | None:
    """Return the format that the suffix of `path` denotes, ignoring a final .gz, or None."""
    name = path.name.lower().removesuffix(GZIP_SUFFIX)
    return next((format for format, suffixes in SUFFIXES_BY_FORMAT.items() if name.endswith(suffixes)), None)


def infer_table_format(path: Path) -> TableFormat:
    table_format = find_table_format(path)
    if table_format is None:
        raise ComproError(
            f"cannot infer the table format of {path}; expected the suffix .parquet, .jsonl, .json, .csv or .tsv"
        )
    return table_format
