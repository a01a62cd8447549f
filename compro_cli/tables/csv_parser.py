"""A parser for CSV and TSV that reports a malformed row without dropping it."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from compro_cli.errors import ComproError, RowError
from compro_cli.tables.chunk import normalize_column_name
from compro_cli.tables.formulas import unescape_formula
from compro_cli.tables.messages import format_value
from compro_cli.tables.text_parsers import Record

_DELIMITERS = ",;\t|"
_MAX_CELL_LENGTH = 1 << 26

# The limit is global. Its default of 131,072 would reject our own output for a column of encoded images.
csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))


def parse_csv_lines(
    lines: Iterable[str], source_name: str, key_columns: Sequence[str], default_delimiter: str
) -> Iterator[Record]:
    """Yield a record of strings and nulls for each non-blank row of `lines`.

    The header is the first line that names one of `key_columns`. It determines the delimiter, which is
    `default_delimiter` if there is one column, and whether spaces after a delimiter are padding. Errors refer to the
    input as `source_name`.
    """
    remaining_lines = iter(lines)
    row_lines: list[str] = []  # The lines of the row being parsed.
    line_number = 1  # The number of the first of those lines.

    def record_lines(header: str) -> Iterator[str]:
        for line in chain([header], remaining_lines):
            row_lines.append(line)
            yield line

    try:
        for header in remaining_lines:
            delimiter = _detect_delimiter(header, key_columns, default_delimiter)
            if delimiter:
                break
            line_number += 1
        else:
            raise ComproError(f"{source_name} has no header line with the column {' or '.join(key_columns)}")
        is_padded = _is_padded(header, delimiter)
        header_cells: list[str] = []
        column_names: list[str] = []
        for cells in csv.reader(record_lines(header), delimiter=delimiter, skipinitialspace=is_padded, strict=True):
            if not header_cells:
                header_cells = cells
                column_names = _parse_column_names(cells, source_name)
            elif _has_stray_quote(row_lines, cells, len(column_names), delimiter):
                raise csv.Error("a quotation mark joins several cells or rows")
            # Concatenated files repeat the header.
            elif any(cell.strip() for cell in cells) and (cells != header_cells or len(cells) == 1):
                yield _build_record(column_names, cells, line_number)
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise ComproError(
            f"{source_name}, line {line_number}: {error}; check its quotation marks. Enclose a cell that contains "
            'them in quotation marks, and double each one inside: "a 12"" ruler"'
        ) from error


def _detect_delimiter(line: str, key_columns: Sequence[str], default_delimiter: str) -> str | None:
    """Return the delimiter with which `line` has the most cells, one of them in `key_columns`, or None."""
    cell_counts = {}
    for delimiter in default_delimiter + _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if any(normalize_column_name(cell) in key_columns for cell in cells):
            cell_counts[delimiter] = len(cells)
    return max(cell_counts, key=cell_counts.__getitem__, default=None)


def _is_padded(header: str, delimiter: str) -> bool:
    """Return whether `header` has a space after a delimiter, outside quotation marks."""
    unquoted_parts = header.split('"')[::2]
    return any(f"{delimiter} " in part for part in unquoted_parts)


def _parse_column_names(cells: list[str], source_name: str) -> list[str]:
    column_names = [unescape_formula(cell.strip()) for cell in cells]
    name_counts = Counter(name or _format_default_name(index) for index, name in enumerate(column_names))
    for name, count in name_counts.items():
        if count > 1:
            raise ComproError(f"{source_name} has two columns named {format_value(name)}; rename one")
    return column_names


def _format_default_name(column_index: int) -> str:
    return f"column_{column_index + 1}"


def _has_stray_quote(row_lines: list[str], cells: list[str], column_count: int, delimiter: str) -> bool:
    """Return whether a quotation mark that was meant as text joined `row_lines`, or their cells, into `cells`."""
    is_multiline = len(row_lines) > 1
    if is_multiline and any(cell.strip() for cell in cells[column_count:]):
        return True
    # Many programs write TSV without quoting. Its lines are then complete rows, regardless of any quotation mark.
    is_unquoted_tsv = delimiter == "\t" and row_lines[0].count("\t") == row_lines[-1].count("\t") == column_count - 1
    return is_unquoted_tsv and (is_multiline or 0 < len(cells) < column_count)


def _build_record(column_names: list[str], cells: list[str], line_number: int) -> Record:
    column_count = len(column_names)
    if any(cell.strip() for cell in cells[column_count:]):
        return RowError(
            f"line {line_number} has {len(cells)} cells; expected {column_count}, as in the header. "
            f"Quote each list: {format_value(cells)}"
        )
    named_cells = zip_longest(column_names, cells[:column_count], fillvalue="")
    return {
        name or _format_default_name(index): unescape_formula(cell) or None
        for index, (name, cell) in enumerate(named_cells)
        if name or cell
    }
