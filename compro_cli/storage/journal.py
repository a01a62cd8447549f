"""A SQLite journal of the items that a resumable job has completed."""

import sqlite3
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from compro_cli.errors import ComproError
from compro_cli.storage.write_errors import translate_write_errors

# This VFS takes no POSIX locks, which Lustre and NFS may not support.
_LOCKLESS_VFS = "win32-none" if sys.platform == "win32" else "unix-none"
# In exclusive mode, the write-ahead log needs no shared memory, which network file systems do not support.
# Journals persist in caches. Rename the table if a payload encoding changes, so that old payloads are recomputed.
_SETUP_SCRIPT = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS items (item_index INTEGER PRIMARY KEY, payload BLOB);
"""


class Journal:
    """A persistent mapping from item index to payload. All methods but `iterate_payloads` are thread-safe."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return self._connection.execute("SELECT count(*) FROM items").fetchone()[0]

    def __contains__(self, item_index: int) -> bool:
        with self._lock:
            cursor = self._connection.execute("SELECT 1 FROM items WHERE item_index = ?", (item_index,))
            return cursor.fetchone() is not None

    def iterate_payloads(self) -> Iterator[bytes]:
        """Yield every payload in index order. No thread may write during the iteration."""
        return (payload for (payload,) in self._connection.execute("SELECT payload FROM items ORDER BY item_index"))

    def write_payloads(self, payloads: Mapping[int, bytes]) -> None:
        """Write `payloads`, keyed by item index, in one transaction."""
        with self._lock, self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO items VALUES (?, ?)", payloads.items())

    def read_range(self, first_index: int, last_index: int) -> dict[int, bytes]:
        """Return {item index: payload} for the items from `first_index` to `last_index`, inclusive."""
        query = "SELECT item_index, payload FROM items WHERE item_index BETWEEN ? AND ?"
        with self._lock:
            return dict(self._connection.execute(query, (first_index, last_index)))


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open or create the journal at `path`. It takes no lock, so the caller must hold one from `acquire_lock`.

    A new journal that receives no writes is deleted, so a job that fails at startup can be rerun with other options.
    """
    is_empty = not path.exists()
    uri = f"{path.absolute().as_uri()}?vfs={_LOCKLESS_VFS}"
    try:
        with (
            translate_write_errors(path),
            closing(sqlite3.connect(uri, check_same_thread=False, uri=True)) as connection,
        ):
            connection.executescript(_SETUP_SCRIPT)
            try:
                yield Journal(connection)
            finally:
                is_empty = is_empty and not connection.total_changes
    except sqlite3.Error as error:
        # SQLite reports an exceeded quota or file size limit as an I/O error, which is an OperationalError.
        is_io_error = isinstance(error, sqlite3.OperationalError)
        remedy = "Check the free space, quota and permissions there" if is_io_error else "Delete it to restart"
        raise ComproError(f"cannot use the journal {path}: {error}. {remedy}") from error
    finally:
        if is_empty:
            path.unlink(missing_ok=True)
