"""Logging, progress bars and job counters. Progress is shown only if the log level is INFO or lower."""

import logging
import re
import sys
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from tqdm import tqdm

ProgressBar: TypeAlias = "tqdm[NoReturn]"

log = logging.getLogger("compro")
_MAX_LOGGED_ERRORS = 20
# C0 and C1 controls, bidirectional overrides, and the surrogates that represent a file name's undecodable bytes.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with a Python escape sequence in place of each character that a terminal would interpret."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_terminal_value(value: object) -> str:
    """Return `value` as escaped text, with commas between the items of a list."""
    return escape_control_characters(", ".join(map(str, value)) if isinstance(value, list) else str(value))


def _escape_log_record(record: logging.LogRecord) -> bool:
    record.msg = escape_control_characters(record.getMessage())
    record.args = ()
    return True


# A filter on the logger also covers the API and worker processes, which do not have the command's handler.
log.addFilter(_escape_log_record)


@dataclass(slots=True)
class JobStats:
    success_count: int = 0
    error_count: int = 0

    def record_error(self, message: str) -> None:
        """Count an error, and log `message` unless _MAX_LOGGED_ERRORS have been logged."""
        self.error_count += 1
        if self.error_count <= _MAX_LOGGED_ERRORS:
            log.warning(message)
        elif self.error_count == _MAX_LOGGED_ERRORS + 1:
            log.warning("further errors are counted but not shown")


def create_progress_bar(description: str, unit: str, total: int | None, initial: int = 0) -> ProgressBar:
    return tqdm(
        desc=description,
        unit=f" {unit}",
        unit_scale=unit == "bytes",
        total=total,
        initial=initial,
        disable=not log.isEnabledFor(logging.INFO),
        mininterval=0.2 if sys.stderr.isatty() else 30,  # Frequent updates would flood a log file.
        maxinterval=60,
        smoothing=0.05,
        dynamic_ncols=True,
    )
