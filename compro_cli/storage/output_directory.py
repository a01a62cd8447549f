"""A directory that receives one file per image, under names that come from untrusted ids."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from compro_cli.errors import RowError
from compro_cli.progress import JobStats
from compro_cli.storage.files import STAGING_SUFFIX
from compro_cli.storage.staging import sync_file

# The errors that a file's name causes. Any other, such as a full disk, ends the job.
_NAME_ERRNOS = {errno.EEXIST, errno.EILSEQ, errno.EINVAL, errno.EISDIR, errno.ENAMETOOLONG, errno.ENOTDIR}


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._real_path = path.resolve()

    def find_relative_path(self, file_path: Path) -> Path | None:
        """Return the path of the user's file `file_path` relative to this directory, or None if it is elsewhere."""
        # `abspath` keeps symlinks, so a file in a symlinked subdirectory is inside.
        for path, directory in (
            (Path(os.path.abspath(file_path)), os.path.abspath(self.path)),  # noqa: PTH100
            (file_path.parent.resolve() / file_path.name, self._real_path),
        ):
            if path.is_relative_to(directory):
                return path.relative_to(directory)
        return None

    def parse_name(self, name: str) -> Path:
        """Return `name` as a relative path. Raise RowError unless it is inside this directory, even after symlinks."""
        relative_path = Path(name)
        if (
            "\0" in name
            or relative_path.anchor
            or any(part == ".." or part.endswith(STAGING_SUFFIX) for part in relative_path.parts)
            or not Path(os.path.realpath(self._real_path / relative_path.parent)).is_relative_to(self._real_path)
        ):
            raise RowError(f"{name!r} is not a valid file name inside {self.path}; rename the image")
        return relative_path

    def append_line(self, relative_path: Path, line: str) -> None:
        with self._create_parent(relative_path) as path, path.open("ab") as file:
            file.write(f"{line}\n".encode())

    def move_file(self, source: Path, relative_path: Path) -> None:
        """Move `source` to `relative_path`. A symlink there is replaced, and its target is not written."""
        with self._create_parent(relative_path) as path:
            if path.is_symlink():
                path.unlink()
            elif path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            elif path.exists():
                shutil.copymode(path, source)
            shutil.move(source, path)  # A symlinked subdirectory may be on another file system.

    def merge_files(self, source_directory: Path, overwrite: bool, stats: JobStats) -> int:
        """Move the files below `source_directory` here. Return how many existing files were kept instead.

        Existing files are replaced only if `overwrite`. A file that cannot be moved is an error in `stats`.
        """
        kept_count = 0
        for directory, _, file_names in os.walk(source_directory):
            for file_name in file_names:
                source = Path(directory, file_name)
                relative_path = source.relative_to(source_directory)
                if not overwrite and os.path.lexists(self.path / relative_path):
                    kept_count += 1
                    continue
                sync_file(source)
                try:
                    self.move_file(source, relative_path)
                except RowError as error:
                    stats.record_error(str(error))
        return kept_count

    @contextmanager
    def _create_parent(self, relative_path: Path) -> Iterator[Path]:
        """Yield the path of `relative_path`, whose parent exists. Convert an error that its name causes to RowError."""
        path = self.path / relative_path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
        except OSError as error:
            if error.errno not in _NAME_ERRNOS:
                raise
            raise RowError(f"cannot write {relative_path}: {error.strerror}; rename the image") from error
