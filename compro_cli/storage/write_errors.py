"""One message for the different exceptions that libraries raise when a disk is full."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from compro_cli.errors import ComproError

# Most libraries drop the errno, so their exceptions are identified by message.
_NO_SPACE_PATTERN = re.compile(
    "|".join(
        [
            *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),  # Python, safetensors, HDF5 and Arrow
            r"\d+ requested and \d+ written",  # numpy
            r"problem writing element \d+",  # numpy, for an array that is not contiguous
            "Not enough free space",  # numpy
            "database or disk is full",  # SQLite
        ]
    )
)


@contextmanager
def translate_write_errors(path: Path | str) -> Iterator[None]:
    """Convert an exception that was caused by a full disk to a ComproError that names `path`."""
    try:
        yield
    except ComproError:
        raise
    except Exception as error:
        # Closing a file after a failed write may raise a second exception, which has the first as its context.
        cause: BaseException | None = error
        while cause is not None:
            match = _NO_SPACE_PATTERN.search(str(cause))
            if match:
                raise ComproError(
                    f"cannot write {path}: the disk is full, or a quota or file size limit is reached ({match[0]}). "
                    "Free some space and rerun"
                ) from error
            cause = cause.__context__
        raise
