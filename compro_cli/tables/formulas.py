"""A reversible escape for CSV cells that a spreadsheet would evaluate as formulas."""

import re

# Leading apostrophes are part of the pattern, so that text which looks escaped is escaped again.
_FORMULA_PATTERN = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_NUMBER_PATTERN = re.compile(r"[+-](?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)


def escape_formula(text: str) -> str:
    """Return `text`, with a leading apostrophe if it starts like a formula and is not a signed number."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) and not _NUMBER_PATTERN.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    return text[1:] if text.startswith("'") and _FORMULA_PATTERN.match(text) else text
