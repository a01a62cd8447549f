"""Atomic outputs: a job writes to a locked staging directory, and its output is renamed on success."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compro_cli.errors import ComproError
from compro_cli.storage.files import STAGING_SUFFIX
from compro_cli.storage.locks import acquire_lock
from compro_cli.storage.write_errors import translate_write_errors

_OUTPUT_NAME = "result"
_STATE_NAME = "progress"
_LOCK_NAME = "lock"
_FINGERPRINT_NAME = "job.json"

_FileVersion = tuple[int, int, int]  # Inode, size and modification time.


class _OutputConflictError(ComproError):
    """Another process created or modified the output during the job."""


@dataclass(frozen=True, slots=True)
class StagingDirectory:
    output_path: Path  # The file or directory that the job writes. It is renamed to the output path on success.
    state_path: Path  # An optional state file. If it exists when the job fails, the directory is kept for a rerun.


@contextmanager
def open_staging_directory(
    output_path: Path,
    fingerprint: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    commit: Callable[[Path], None] | None = None,
) -> Iterator[StagingDirectory]:
    """Lock a staging directory on the file system of `output_path`, and commit the staged output on success.

    `fingerprint` holds every value that the saved state depends on. If an interrupted run saved its state with a
    different fingerprint, ComproError is raised.

    A file at `output_path` is replaced only if `overwrite` is true and the file is unchanged since this call.
    Otherwise, ComproError is raised when the job ends, and the staged output is kept. If there is a `commit`
    function, it is called with the staged output instead, and nothing is written to `output_path`.
    """
    output_path = output_path.resolve()
    directory = _get_staging_path(output_path)
    staging = StagingDirectory(directory / (_OUTPUT_NAME + output_path.suffix), directory / _STATE_NAME)
    if _contains_user_files(directory):
        raise ComproError(
            f"{directory} contains files that compro did not write, but is the staging directory of "
            f"{output_path.name}; move it or choose another output"
        )
    replaceable_versions = _read_output_versions(output_path) if overwrite else {}
    with translate_write_errors(output_path):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # The file to be replaced may be private.
        with acquire_lock(directory / _LOCK_NAME, output_path, blocking=False):
            has_conflict = False
            try:
                if staging.state_path.exists():
                    _validate_fingerprint(directory, fingerprint or {})
                else:
                    _initialize_directory(staging, fingerprint or {})
                yield staging
                if commit:
                    commit(staging.output_path)
                else:
                    _commit_output(staging.output_path, output_path, replaceable_versions)
                staging.state_path.unlink(missing_ok=True)
            except _OutputConflictError:
                has_conflict = True
                raise
            finally:
                if not has_conflict and not staging.state_path.exists():
                    shutil.rmtree(directory, ignore_errors=True)


def _get_staging_path(output_path: Path) -> Path:
    if output_path.is_dir():
        return output_path / STAGING_SUFFIX
    return output_path.with_name(output_path.name + STAGING_SUFFIX)


def _contains_user_files(directory: Path) -> bool:
    if (directory / _LOCK_NAME).exists() or (directory / _FINGERPRINT_NAME).exists():
        return False
    return directory.exists() and any(directory.iterdir())


def _initialize_directory(staging: StagingDirectory, fingerprint: Mapping[str, Any]) -> None:
    # A run that was killed before it saved any state may have left an incomplete output.
    if staging.output_path.is_dir():
        shutil.rmtree(staging.output_path)
    staging.state_path.with_name(_FINGERPRINT_NAME).write_text(json.dumps(fingerprint), encoding="utf-8")


def _validate_fingerprint(directory: Path, fingerprint: Mapping[str, Any]) -> None:
    saved = json.loads((directory / _FINGERPRINT_NAME).read_bytes())
    # The JSON round trip converts tuples and enums as it did for the saved fingerprint.
    current = json.loads(json.dumps(fingerprint))
    differences = [
        f"{name} (was {saved.get(name)}, now {current.get(name)})"
        for name in saved | current
        if saved.get(name) != current.get(name)
    ]
    if differences:
        raise ComproError(
            f"an interrupted run of this output had other {', '.join(differences)}. "
            f"Repeat its command to resume it, or delete {directory} to restart"
        )


def _read_output_versions(output_path: Path) -> dict[Path, _FileVersion | None]:
    """Return {path: version} for the file `output_path`, or for each entry of that directory."""
    paths = output_path.iterdir() if output_path.is_dir() else [output_path]
    return {path: _read_file_version(path) for path in paths}


def _read_file_version(path: Path) -> _FileVersion | None:
    try:
        stat_result = path.lstat()
    except FileNotFoundError:
        return None
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns


def _commit_output(
    staged_path: Path, output_path: Path, replaceable_versions: Mapping[Path, _FileVersion | None]
) -> None:
    """Flush the file or directory `staged_path` to disk, and rename it to `output_path`.

    If both are directories, the files are moved individually, which preserves other files in `output_path`. Only the
    files in `replaceable_versions` are replaced, and they keep their modes.
    """
    file_paths = [staged_path]
    if staged_path.is_dir():
        # Manifests are moved last, because a manifest marks its directory as complete.
        file_paths = sorted(staged_path.iterdir(), key=lambda path: path.suffix == ".json")
    for file_path in file_paths:
        sync_file(file_path)
    destinations = {staged_path: output_path}
    if staged_path.is_dir() and output_path.is_dir():
        destinations = {file_path: output_path / file_path.name for file_path in file_paths}
    for destination in destinations.values():
        if _read_file_version(destination) not in (None, replaceable_versions.get(destination)):
            raise _OutputConflictError(
                f"{destination} was created or modified during this run, and is not replaced. The finished result is "
                f"{staged_path}; move it, or rerun with --overwrite"
            )
    for source, destination in destinations.items():
        if destination.is_file():
            shutil.copymode(destination, source)
        source.replace(destination)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, a file in a staging directory, so that a crash leaves either its old content or `content`."""
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.write_bytes(content)
    sync_file(temporary_path)
    temporary_path.replace(path)
