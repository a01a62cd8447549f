"""Parsers for JSON Lines and JSON arrays that report a malformed row without dropping it."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeVar

import ijson

from compro_cli.errors import ComproError, RowError
from compro_cli.tables.messages import format_value

# A row that cannot be parsed is represented by its error, so that later rows keep their indices.
Record = dict[str, Any] | RowError

_Value = TypeVar("_Value")
_PIPE_READ_BYTES = 1 << 16
_MAX_NESTING_DEPTH = 200  # Deeper values could exceed the recursion limit when they are pickled or written.


def unwrap_record(record: _Value | RowError) -> _Value:
    """Return `record`, or raise it if it is a RowError."""
    if isinstance(record, RowError):
        raise record
    return record


def parse_json_lines(lines: Iterable[str], source_name: str, first_line_number: int = 1) -> Iterator[Record]:
    """Yield a record for each non-blank line of `lines`. Errors refer to the input as `source_name`."""
    for line_number, line in enumerate(lines, first_line_number):
        text = line.strip()
        if line_number == 1 and (text in ("[", "{") or text.startswith("[{")):
            raise ComproError(
                f"{source_name} is a JSON document, not JSON Lines; expected one object per line, as `jq -c` writes, "
                "or a .json file with an array of objects"
            )
        if text:
            yield _parse_json_line(text, f"line {line_number}")


def _parse_json_line(line: str, location: str) -> Record:
    try:
        value = json.loads(line)
        # An unpaired surrogate is parsed without an error, but cannot be encoded in the output.
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        return RowError(f"{location} is not valid JSON ({reason}): {format_value(line)}")
    return _validate_object(value, location)


def parse_json_array(file: IO[bytes], source_name: str) -> Iterator[Record]:
    """Yield a record for each element of the JSON array in `file`. Errors refer to the input as `source_name`."""
    element_count = 0
    try:
        # With `use_float`, ijson rejects integers beyond 64 bits. Without it, each non-integer is a Decimal.
        for element in ijson.items(file, "item"):
            element_count += 1
            record = _validate_object(element, f"element {element_count}")
            yield record if isinstance(record, RowError) else json.loads(json.dumps(record, default=float))
    except (ijson.JSONError, ValueError) as error:
        reason = format_value(" ".join(str(error).split()))
        raise ComproError(f"{source_name} is not valid JSON after {element_count} elements: {reason}") from error


def _validate_object(value: Any, location: str) -> Record:
    """Return `value` if it is an object of at most _MAX_NESTING_DEPTH levels, and otherwise an error."""
    if not isinstance(value, dict):
        return RowError(f"{location} is not a JSON object: {format_value(value)}")
    containers: list[Any] = [value]
    for _ in range(_MAX_NESTING_DEPTH):
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, dict | list)
        ]
        if not containers:
            return value
    return RowError(f"{location} is nested more than {_MAX_NESTING_DEPTH} levels deep")


def read_available_lines(file_descriptor: int) -> Iterator[list[str]]:
    """Yield the complete lines that each read of `file_descriptor` returns, without waiting for more."""
    blocks = iter(lambda: os.read(file_descriptor, _PIPE_READ_BYTES), b"")
    partial_line = ""
    for text in codecs.iterdecode(blocks, "utf-8-sig"):
        *lines, partial_line = (partial_line + text).split("\n")
        yield lines
    yield [partial_line]
