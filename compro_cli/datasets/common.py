"""The caption type and the parsing functions that the dataset readers share."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ijson

from compro_cli.errors import ComproError
from compro_cli.storage.files import translate_decode_errors
from compro_cli.tables.messages import format_value

SPLITS = ("train", "val", "test")
_SPLIT_BY_ALIAS = {"restval": "train", "valid": "val", "validation": "val"}


@dataclass(frozen=True, slots=True)
class GroundedCaption:
    split: str
    text: str
    spans: list[tuple[int, int]]  # The (start, end) character offsets of each phrase that has regions.
    cells: dict[str, Any]  # Control table cells: the image id, and the regions and label of each span.


def parse_split_name(name: str) -> str:
    """Return the element of SPLITS that `name` denotes. Karpathy's `restval` split is training data."""
    alias = name.strip().lower()
    split = _SPLIT_BY_ALIAS.get(alias, alias)
    if split not in SPLITS:
        raise ValueError(f"split is {format_value(name)}; expected {', '.join(SPLITS)} or restval")
    return split


def format_json_id(value: Any) -> str:
    """Return the id `value` as text, which is the same for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@contextmanager
def open_json_stream(path: Path, format_name: str) -> Iterator[IO[bytes]]:
    """Open `path` for ijson, and report a syntax or structure error in the block as a file not in `format_name`."""
    try:
        with path.open("rb") as file, translate_decode_errors(str(path)):
            codecs.getincrementaldecoder("utf-8")().decode(file.peek())  # ijson reports UTF-16 as a syntax error.
            if file.peek().startswith(codecs.BOM_UTF8):
                file.seek(len(codecs.BOM_UTF8))
            yield file
    except KeyError as error:
        raise ComproError(f"{path} is not {format_name}: an entry has no key {error}") from error
    except (ijson.JSONError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ComproError(f"{path} is not {format_name}: {type(error).__name__} {error}") from error


def iterate_json_list(file: IO[bytes], key: str) -> Iterator[Any]:
    """Yield the elements of the list at the top-level `key`, and rewind `file` so that another list can be read."""
    start_offset = file.tell()
    yield from ijson.items(file, f"{key}.item", use_float=True)
    file.seek(start_offset)
