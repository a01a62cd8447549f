"""The options and exit statuses that several commands share."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from compro_cli.devices import parse_device
from compro_cli.errors import OptionError
from compro_cli.progress import JobStats, log
from compro_cli.storage.files import STDIO
from compro_cli.tables.formats import TableFormat, infer_table_format
from compro_cli.tables.image_ids import Shard

DEFAULT_SHARD = Shard()
_EXIT_TOO_MANY_ERRORS = 3
_EXIT_CLOSED_PIPE = 141  # The status that a shell reports for SIGPIPE.


def _validate_device(name: str) -> str:
    try:
        parse_device(name)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from error
    return name


def _parse_shard(value: str | Shard) -> Shard:
    match = re.fullmatch(r"(\d+)/(\d+)", str(value))
    if not match or int(match[1]) >= int(match[2]):
        raise typer.BadParameter(f"shard is {value!r}; expected I/N with I from 0 to N - 1, such as 0/4")
    return Shard(int(match[1]), int(match[2]))


def _set_log_level(quiet: bool) -> bool:
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    return quiet


Device = Annotated[
    str,
    typer.Option(
        callback=_validate_device, help="Run on auto, cpu, cuda or cuda:N. With cuda, there is no fallback to the CPU."
    ),
]
ShardOption = Annotated[
    Shard,
    typer.Option(
        parser=_parse_shard, metavar="I/N", help="Process only shard I of N. Shards count from 0 and split by image."
    ),
]
Levels = Annotated[
    Literal["flickr", "coco"] | None,
    typer.Option(
        help="Use this dataset's word count ranges for the four length levels.", show_default="flickr; coco for COCO"
    ),
]
RecordedLevels = Annotated[
    Literal["flickr", "coco"] | None,
    typer.Option(
        help="Interpret length_level with this dataset's word count ranges.",
        show_default="those in the Parquet metadata, or flickr",
    ),
]
TableOutput = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write the table to this file.", show_default="standard output")
]
OutputFormat = Annotated[
    TableFormat | None,
    typer.Option(help="Write the table in this format.", show_default="from the output's extension, or jsonl"),
]
Ids = Annotated[
    Path | None,
    typer.Option(help="For features in one dense array, read the image ids from this text file, in row order."),
]
IdColumn = Annotated[
    str | None,
    typer.Option(help="Read the image ids from this column of the table.", show_default="image_id, or else file_name"),
]
Classes = Annotated[
    Path | None,
    typer.Option(help="For features with class scores or class indices, read the class names from this text file."),
]
MaxErrors = Annotated[int, typer.Option(min=0, help="Exit with status 3 if more than this many rows have errors.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", callback=_set_log_level, help="Print only warnings and errors.")]


def parse_signals(text: str | None) -> tuple[str, ...]:
    """Return the signal names in comma-separated `text`, in registry order. If `text` is None, return all of them."""
    from compro_cli.signals.registry import SIGNALS

    if text is None:
        return tuple(SIGNALS)
    names = set(text.lower().replace(",", " ").split()) - {"none"}
    unknown_names = names.difference(SIGNALS)
    if unknown_names:
        raise typer.BadParameter(
            f"unknown signal {min(unknown_names)!r}; expected {', '.join(SIGNALS)} or none", param_hint="--signals"
        )
    return tuple(name for name in SIGNALS if name in names)


def parse_names(values: list[str] | None) -> list[str] | None:
    """Return the non-blank names in all of the comma-separated `values` of a repeated option, or None."""
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()] or None


def resolve_output_format(output: Path | None, format: TableFormat | None) -> tuple[Path | None, TableFormat]:
    """Return the output path, which is None for standard output, and `format` or the format that `output` implies."""
    if output is not None and output != STDIO:
        return output, format or infer_table_format(output)
    if format is TableFormat.PARQUET and sys.stdout.isatty():
        raise typer.BadParameter("parquet is binary and standard output is a terminal; pass -o", param_hint="--format")
    return None, format or TableFormat.JSONL


@contextmanager
def exit_on_closed_pipe() -> Iterator[None]:
    """Exit silently with status 141 if the reader of standard output closes the pipe."""
    try:
        yield
    except BrokenPipeError:
        # The interpreter flushes standard output at exit, which would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(_EXIT_CLOSED_PIPE) from None


def exit_on_errors(stats: JobStats, max_errors: int) -> None:
    """Exit with status 3 if the job had more than `max_errors` errors."""
    if stats.error_count > max_errors:
        raise typer.Exit(_EXIT_TOO_MANY_ERRORS)
