"""The chunks that remain to be captioned, and the journal of completed rows."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from compro_cli.progress import ProgressBar
from compro_cli.signals.results import Payloads
from compro_cli.storage.journal import Journal
from compro_cli.tables.chunk import Chunk


@dataclass(slots=True)
class ChunkTask:
    chunk: Chunk
    payloads: Payloads  # Of the rows that are complete.

    def get_pending_rows(self) -> Chunk:
        row_indices = self.chunk.row_indices
        return self.chunk.select_rows(
            [offset for offset, index in enumerate(row_indices) if index not in self.payloads]
        )


class TaskSource:
    """Pairs each of `chunks` with its journaled results. It can be iterated again if `chunks` can."""

    def __init__(self, chunks: Iterable[Chunk], journal: Journal | None, progress_bar: ProgressBar) -> None:
        self._chunks = chunks
        self._journal = journal
        self._progress_bar = progress_bar
        self._progress_lock = threading.Lock()
        self.is_stream = progress_bar.total is None

    def __iter__(self) -> Iterator[ChunkTask]:
        for chunk in self._chunks:
            payloads = {}
            if self._journal is not None:
                payloads = self._journal.read_range(chunk.row_indices[0], chunk.row_indices[-1])
            yield ChunkTask(chunk, payloads)

    def record_payloads(self, payloads: Payloads) -> None:
        """Journal `payloads` and advance the progress bar. Several threads may call this concurrently."""
        if self._journal is not None and payloads:
            self._journal.write_payloads(payloads)
        with self._progress_lock:
            self._progress_bar.update(len(payloads))


@dataclass(frozen=True, slots=True)
class TaskSink:
    """Receives the results of one task of `source`."""

    source: TaskSource
    task: ChunkTask

    def add_payloads(self, payloads: Payloads) -> None:
        self.source.record_payloads(payloads)
        self.task.payloads.update(payloads)
