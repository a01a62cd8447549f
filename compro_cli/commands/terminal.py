"""Captions as a human-readable table on the terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from tqdm import tqdm

from compro_cli.progress import format_terminal_value
from compro_cli.signals.compliance import CHECK_COLUMNS
from compro_cli.signals.constraints import CONSTRAINT_COLUMNS
from compro_cli.signals.registry import SIGNALS
from compro_cli.signals.results import IMAGE_SIMILARITY_COLUMN, OUTPUT_COLUMNS
from compro_cli.tables.chunk import Chunk
from compro_cli.tables.writers import ResultRows, TableWriter

_CONTROL_COLUMNS = [*(column for signal in SIGNALS.values() for column in signal.columns), *CONSTRAINT_COLUMNS]


class TerminalWriter(TableWriter):
    """Prints each chunk as soon as it is complete. Column widths do not depend on content, so the chunks align."""

    def __init__(self) -> None:
        super().__init__(OUTPUT_COLUMNS)
        self._console = Console()
        self._is_first_chunk = True

    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        table = _create_table(show_header=self._is_first_chunk)
        for record, result in zip(chunk.select_cells(["image_id", *_CONTROL_COLUMNS]), results, strict=True):
            row = record if isinstance(record, dict) else {}  # An unparsable row has no cells.
            table.add_row(*_format_row(row, result))
        with tqdm.external_write_mode():
            self._console.print(table)
        self._is_first_chunk = False


def _create_table(show_header: bool) -> Table:
    return Table(
        Column("image", overflow="fold", width=12),
        Column("controls", overflow="fold", ratio=2),
        Column("caption", overflow="fold", ratio=3),
        Column("compliance", overflow="fold", width=16),
        box=box.SIMPLE_HEAD,
        show_header=show_header,
        show_edge=False,
        expand=True,
    )


def _format_row(row: dict[str, Any], result: dict[str, Any]) -> list[Text]:
    """Return the image, controls, caption and compliance cells for the input `row` and its `result`."""
    image_id = format_terminal_value(row.get("image_id", ""))
    controls = [f"{column} {_format_control(row[column])}" for column in _CONTROL_COLUMNS if column in row]
    if result.get("rank"):  # The preceding row has the same image and controls.
        image_id = ""
        controls = [f"rank {result['rank']}"]
    caption = (
        Text(format_terminal_value(result["error"]), "red")
        if result["error"]
        else Text(format_terminal_value(result["caption"]))
    )
    checks = [_format_check(column, result[column]) for column in CHECK_COLUMNS if result.get(column) is not None]
    if result.get(IMAGE_SIMILARITY_COLUMN) is not None:
        checks.append(Text(f"similarity {result[IMAGE_SIMILARITY_COLUMN]:.3f}"))
    return [Text(image_id), Text("\n".join(controls)), caption, Text("\n").join(checks)]


def _format_control(value: Any) -> str:
    """Format a control cell, with "-" for an unnamed set."""
    return format_terminal_value(
        ["-" if item in (None, "") else item for item in value] if isinstance(value, list) else value
    )


def _format_check(column: str, is_satisfied: bool) -> Text:
    name = column.removesuffix("_ok")
    return Text(f"{name} ok") if is_satisfied else Text(f"{name} missed", "red")
