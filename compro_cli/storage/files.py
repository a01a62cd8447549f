"""Input file discovery and hashing, and the checks that prevent an output from replacing user data."""

import hashlib
import os
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from compro_cli.errors import ComproError
from compro_cli.progress import log

STDIO = Path("-")  # Standard input or standard output.
STAGING_SUFFIX = ".partial"
_HASH_LENGTH = 16
_DIGITS_PATTERN = re.compile(r"([0-9]+)")


def list_visible_files(path: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """Return the files below the directory `path` that have one of `suffixes`, or `[path]` if it is a file.

    Numbers in names sort by value. Hidden files, hidden directories and staging directories are skipped.
    """
    if not path.is_dir():
        return [path] if path.is_file() else []
    file_paths = [
        file_path for file_path in _iterate_files(path) if suffixes is None or file_path.suffix.lower() in suffixes
    ]
    return sorted(file_paths, key=_build_sort_key)


def _iterate_files(root: Path) -> Iterator[Path]:
    """Yield the visible files below `root`, following symlinks and visiting each directory once."""
    visited_directories = set(root.resolve().parents)  # A symlink to an ancestor is a cycle.
    pending_directories = deque([root])
    while pending_directories:
        directory = pending_directories.popleft()
        real_directory = directory.resolve()
        if real_directory in visited_directories:
            continue
        visited_directories.add(real_directory)
        with os.scandir(directory) as entries:
            visible_entries = sorted(filter(_is_visible, entries), key=lambda entry: entry.name)
        for entry in visible_entries:
            path = directory / entry.name
            if entry.is_dir(follow_symlinks=False):
                pending_directories.appendleft(path)
            elif entry.is_symlink() and path.is_dir():
                # Symlinks are visited last, so that adding one does not change the path, and the id, of any file.
                pending_directories.append(path)
            else:
                if entry.is_symlink() and not path.suffix and not path.exists():
                    log.warning("%s is skipped: it is a broken symlink to %s", path, path.readlink())
                yield path


def _is_visible(entry: os.DirEntry[str]) -> bool:
    # Only root can list lost+found.
    return not (entry.name.startswith(".") or entry.name.endswith(STAGING_SUFFIX) or entry.name == "lost+found")


def _build_sort_key(path: Path) -> list[tuple[list[str | int], str]]:
    """Return a key with which `part.2` sorts before `part.10`."""
    return [
        ([int(token) if index % 2 else token for index, token in enumerate(_DIGITS_PATTERN.split(name))], name)
        for name in path.parts
    ]


def hash_file_contents(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:_HASH_LENGTH]


def hash_file_metadata(paths: Iterable[Path]) -> str:
    """Hash the name, size and modification time of each of `paths`, for inputs that are too large to read twice."""
    digest = hashlib.sha256()
    for path in paths:
        metadata = None
        if path.exists():
            stat_result = path.stat()
            metadata = (stat_result.st_size, stat_result.st_mtime_ns)
        digest.update(repr((path.name, metadata)).encode())
    return digest.hexdigest()[:_HASH_LENGTH]


def validate_output_file(output_path: Path, input_paths: Iterable[Path] = (), overwrite: bool = False) -> None:
    """Raise ComproError unless `output_path` is absent or replaceable.

    It is replaceable if it is a regular file, it is neither in `input_paths` nor a standard stream, and `overwrite`
    is true.
    """
    if not output_path.exists():
        return
    if any(input_path.exists() and output_path.samefile(input_path) for input_path in input_paths):
        raise ComproError(f"output {output_path} is an input of this job; choose another output")
    if _is_stream_file(output_path, sys.stdin):
        raise ComproError(f"output {output_path} is this job's standard input; choose another output")
    if _is_stream_file(output_path, sys.stdout) or _is_stream_file(output_path, sys.stderr):
        raise ComproError(
            f"output {output_path} is this job's standard output or error; use either -o or a shell redirection"
        )
    if not output_path.is_file():
        raise ComproError(f"output {output_path} is not a regular file; pass the path of a file to write")
    if not overwrite:
        raise ComproError(f"output {output_path} exists; pass --overwrite to replace it")


def _is_stream_file(path: Path, stream: TextIO) -> bool:
    # A stream may be None or closed, and in a notebook it has no file descriptor.
    with suppress(AttributeError, ValueError, OSError):
        return os.path.samestat(path.stat(), os.fstat(stream.fileno()))
    return False


def validate_output_directory(output_directory: Path, manifest_name: str, overwrite: bool) -> None:
    """Raise ComproError unless `output_directory` is absent, empty, or replaceable.

    It is replaceable if it contains `manifest_name` and `overwrite` is true.
    """
    if not output_directory.exists():
        return
    # A staging subdirectory is the state of an interrupted run, so the directory still counts as empty.
    if output_directory.is_dir() and all(path.name == STAGING_SUFFIX for path in output_directory.iterdir()):
        return
    if not (output_directory / manifest_name).exists():
        raise ComproError(
            f"output {output_directory} exists and has no {manifest_name}; expected a new or empty directory"
        )
    if not overwrite:
        raise ComproError(f"output {output_directory} exists; pass --overwrite to replace it")


def read_lines(path: Path) -> list[str]:
    """Return the stripped, non-blank lines of the UTF-8 file `path`, or of standard input if `path` is STDIO."""
    content = sys.stdin.buffer.read() if path == STDIO else path.read_bytes()
    with translate_decode_errors("standard input" if path == STDIO else str(path)):
        text = content.decode("utf-8-sig")
    # `str.splitlines` also splits at characters that are valid in an id, such as U+2028.
    return [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]


def escape_undecodable_bytes(text: str) -> str:
    """Make `text` encodable as UTF-8. Python represents the invalid bytes of a file name as surrogates."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def translate_decode_errors(source_name: str) -> Iterator[None]:
    """Convert a UnicodeDecodeError to a ComproError that names `source_name`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ComproError(f"{source_name} is not UTF-8 text; save it as UTF-8") from error
