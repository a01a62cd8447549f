"""File locks between processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from compro_cli.errors import ComproError


@contextmanager
def acquire_lock(lock_path: Path, protected_path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold the lock `lock_path`, which guards `protected_path`. Unless `blocking`, raise ComproError if it is held.

    On a file system that does not implement flock, filelock uses the existence of `lock_path` as the lock.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_path, blocking=blocking))
        except Timeout as error:
            raise ComproError(
                f"another run is writing {protected_path}; wait for it, or delete {lock_path} if it has ended"
            ) from error
        except OSError as error:
            raise ComproError(
                f"cannot lock {lock_path}: {error}. {protected_path} must be on a writable file system with locks"
            ) from error
        yield


def is_locked(lock_path: Path) -> bool:
    try:
        with FileLock(lock_path, blocking=False):
            return False
    except Timeout:
        return True
