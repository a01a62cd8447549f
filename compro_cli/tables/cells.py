"""Parsers for the cells of a control table.

They accept what spreadsheets and dataframe libraries write: 3.0 for 3, NaN or "" for null, and JSON text for a list.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

from compro_cli.errors import RowError
from compro_cli.tables.messages import format_value

Row = Mapping[str, Any]

_NULL_LITERALS = {"nan", "na", "n/a", "<na>", "null"}
_VERBATIM_COLUMNS = ("image_id", "prefix")  # Any text is valid in these, including "NA" and "null".
_MAX_EXACT_FLOAT = 2**53 - 1
_BOOLEAN_LITERALS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def get_cell(row: Row, column: str) -> Any:
    """Return the value of `column` in `row`, with strings stripped, or None if it is missing, blank or null."""
    value = row.get(column)
    if isinstance(value, str):
        text = value.strip()
        is_null = column not in _VERBATIM_COLUMNS and text.lower() in _NULL_LITERALS
        return None if is_null or not text else text
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def is_blank(row: Row, column: str) -> bool:
    """Return whether `column` in `row` is null or an empty list."""
    value = get_cell(row, column)
    return value is None or (column not in _VERBATIM_COLUMNS and value in ([], "[]"))


def parse_integer(value: Any, column: str) -> int:
    """Convert `value` to an integer, or raise a RowError that names `column`."""
    with suppress(TypeError, ValueError, ArithmeticError):
        # A float would round an integer above 2**53. It only bounds the magnitude here.
        number = Decimal(str(value))
        if math.isfinite(number) and number == number.to_integral_value():
            return int(number)
    raise RowError(f"{column} has the value {format_value(value)}; expected an integer")


def parse_integer_cell(row: Row, column: str, minimum: int, maximum: int) -> int | None:
    """Return `column` as an integer from `minimum` to `maximum`, inclusive, or None if it is null."""
    value = get_cell(row, column)
    if value is None:
        return None
    integer = parse_integer(value, column)
    if not minimum <= integer <= maximum:
        raise RowError(f"{column} is {format_value(integer)}; expected an integer from {minimum} to {maximum}")
    return integer


def parse_boolean_cell(row: Row, column: str) -> bool | None:
    value = get_cell(row, column)
    if value is None:
        return None
    literal = str(value).lower().removesuffix(".0")
    if literal not in _BOOLEAN_LITERALS:
        raise RowError(f"{column} is {format_value(value)}; expected true or false")
    return _BOOLEAN_LITERALS[literal]


def parse_list_cell(row: Row, column: str) -> list[Any]:
    """Return `column` as a list. A null cell gives an empty list, and a scalar gives a list of one element."""
    value = get_cell(row, column)
    if isinstance(value, str) and value.startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise RowError(
                f'{column} is {format_value(value)}; write lists as JSON, such as [[1], [2, 3]] or ["dog"]'
            ) from error
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def parse_text_list_cell(row: Row, column: str) -> list[str]:
    values = parse_list_cell(row, column)
    if not all(isinstance(value, str) and value.strip() for value in values):
        raise RowError(f"{column} is {format_value(values)}; expected non-blank strings")
    return [value.strip() for value in values]


def parse_image_id(row: Row) -> str:
    value = get_cell(row, "image_id")
    if value is None:
        raise RowError("image_id is missing")
    if isinstance(value, str | UUID):
        # Surrounding spaces may distinguish two file names. If they do not, ImageIdResolver ignores them.
        return str(row["image_id"])
    if isinstance(value, float) and abs(value) > _MAX_EXACT_FLOAT:
        raise RowError(f"image_id is the float {value!r}, which has lost digits; store ids as text or integers")
    return str(value if type(value) is int else parse_integer(value, "image_id"))
