"""The sequence that every resumable job follows: stage the output, open its journal, and commit on success."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from compro_cli.progress import log
from compro_cli.storage.journal import Journal, open_journal
from compro_cli.storage.staging import open_staging_directory


@dataclass(frozen=True, slots=True)
class ResumableOutput:
    path: Path  # The staged file to write. It is renamed to the output path on success.
    journal: Journal  # The items that this run and interrupted runs have completed.


@contextmanager
def open_resumable_output(
    output_path: Path,
    fingerprint: Mapping[str, Any],
    unit: str,
    *,
    overwrite: bool = False,
    commit: Callable[[Path], None] | None = None,
) -> Iterator[ResumableOutput]:
    """Stage `output_path`, resuming an interrupted run that had the same version and `fingerprint`.

    `unit` names the journal's items in the log, such as "rows". `overwrite` and `commit` are as in
    `open_staging_directory`.
    """
    with (
        open_staging_directory(
            output_path, {"version": version("compro"), **fingerprint}, overwrite=overwrite, commit=commit
        ) as staging,
        open_journal(staging.state_path) as journal,
    ):
        saved_count = len(journal)
        if saved_count:
            log.info("resuming: %d %s are done", saved_count, unit)
        yield ResumableOutput(staging.output_path, journal)
