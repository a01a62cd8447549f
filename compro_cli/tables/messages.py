"""Values in error messages, whose length must not grow with the input."""

import reprlib
from typing import Any

_MAX_VALUE_LENGTH = 300
_REPR = reprlib.Repr()
_REPR.maxlevel = 3
_REPR.maxlist = 20
_REPR.maxstring = 200
_REPR.maxother = 200


def format_value(value: Any) -> str:
    """Return the repr of `value`, abbreviated with "..." if it is long."""
    text = _REPR.repr(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."
