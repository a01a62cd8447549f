"""The Executor protocol, and the executor that runs one engine in this process."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Protocol

from compro_cli.captioning.processor import RequestProcessor
from compro_cli.captioning.tasks import ChunkTask, TaskSink, TaskSource
from compro_cli.captioning.worker import CaptionWorker
from compro_cli.devices import Device
from compro_cli.engine.engine import Engine
from compro_cli.extraction.similarity import SimilarityScorer
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import Precision
from compro_cli.options import validate_integer
from compro_cli.parallel import WorkerPool, map_with_prefetch

MAX_WORKER_COUNT = 16
# A chunk's rows are sorted by length, so more batches mean less padding. On CUDA, each worker needs a chunk of its own.
_BATCHES_PER_CHUNK = {"cpu": 8, "cuda": 2}
_PREFETCHED_CHUNKS_PER_WORKER = 2


class Workload(NamedTuple):
    """What a pipeline creates its executor for."""

    bundle: Bundle
    processor: RequestProcessor
    count_rows: Callable[[], int | None]  # It returns None for a stream.


class Executor(Protocol):
    device: Device
    precision: Precision
    chunk_size: int  # The preferred number of rows per chunk.

    @property
    def busy_seconds(self) -> float | None:
        """The time that the model has spent generating, if it is known."""

    def run_tasks(self, tasks: TaskSource) -> Generator[ChunkTask]:
        """Complete each of `tasks`, record its new results, and yield it, in input order."""

    def close(self) -> None: ...


class LocalExecutor:
    _engine: Engine

    def __init__(self, workload: Workload, load_engine: Callable[[], Engine], worker_count: int) -> None:
        """`worker_count` processes do all work per row. They start while `load_engine` runs."""
        validate_integer("workers", worker_count, 0)
        config = workload.processor.config
        create_worker = (
            partial(CaptionWorker.from_config, config, workload.bundle)
            if worker_count
            else lambda: CaptionWorker(workload.processor, self._engine.generator)
        )
        with ExitStack() as resources:
            self._pool = resources.enter_context(WorkerPool(worker_count, create_worker))
            self._engine = load_engine()
            self._scorers = [SimilarityScorer(str(self._engine.device))] if config.needs_similarity else []
            resources.pop_all()
        self.device = self._engine.device
        self.precision = self._engine.precision
        self.chunk_size = self._engine.batch_size * _BATCHES_PER_CHUNK[self.device.type]

    @property
    def busy_seconds(self) -> float:
        return self._engine.busy_seconds

    def run_tasks(self, tasks: TaskSource) -> Generator[ChunkTask]:
        complete_task = partial(self._complete_task, tasks)
        worker_count = self._pool.worker_count
        # Prefetching from a stream would delay finished rows until more input arrives.
        if tasks.is_stream or not worker_count:
            yield from map(complete_task, tasks)
            return
        with ThreadPoolExecutor(worker_count) as threads:
            try:
                yield from map_with_prefetch(
                    threads, complete_task, tasks, _PREFETCHED_CHUNKS_PER_WORKER * worker_count
                )
            except BaseException:
                self._pool.close()  # The threads' calls then fail at once.
                raise

    def _complete_task(self, tasks: TaskSource, task: ChunkTask) -> ChunkTask:
        pending_rows = task.get_pending_rows()
        if pending_rows:
            with self._engine.open_context() as context:
                sink = TaskSink(tasks, task)
                self._pool.run_task(CaptionWorker.caption_chunk, pending_rows, context, sink, *self._scorers)
        return task

    def close(self) -> None:
        self._pool.close()
