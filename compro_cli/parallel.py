"""Ordered parallel maps over threads and worker processes.

torch's DataLoader would do the same work, but captioning must not import torch.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from compro_cli.errors import ComproError, RowError
from compro_cli.rpc import Channel

Task = TypeVar("Task")
Result = TypeVar("Result")
Worker = TypeVar("Worker")

# Set once in each worker process.
_process_worker: Any
_process_channels: list[Channel]


def map_with_prefetch(
    executor: Executor, function: Callable[[Task], Result], tasks: Iterable[Task], prefetch_count: int
) -> Iterator[Result]:
    """Yield `function(task)` for each of `tasks` in order, with at most `prefetch_count` later tasks submitted."""
    pending: deque[Future[Result]] = deque()
    for task in tasks:
        pending.append(executor.submit(function, task))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_in_threads(
    function: Callable[[Task], Result], tasks: Iterable[Task], thread_count: int, prefetch_count: int
) -> Generator[Result | RowError]:
    """Yield `function(task)`, or the RowError that it raised, for each of `tasks` in order."""

    def run_task(task: Task) -> Result | RowError:
        try:
            return function(task)
        except RowError as error:
            return error

    executor = ThreadPoolExecutor(thread_count)
    try:
        yield from map_with_prefetch(executor, run_task, tasks, prefetch_count)
    finally:
        executor.shutdown(cancel_futures=True)


class WorkerPool(Generic[Worker]):
    """Spawned processes that each hold one `create_worker()`. Without any, this process creates it on first use."""

    def __init__(self, worker_count: int, create_worker: Callable[[], Worker]) -> None:
        self.worker_count = worker_count
        if not worker_count:
            self._get_local_worker = cache(create_worker)
            return
        self._channels = [Channel() for _ in range(worker_count)]
        self._free_channel_indices: SimpleQueue[int] = SimpleQueue()
        context = multiprocessing.get_context("spawn")
        self._executor = ProcessPoolExecutor(
            worker_count, context, _initialize_process, (create_worker, self._channels)
        )
        for index in range(worker_count):
            self._free_channel_indices.put(index)
            self._executor.submit(int)  # The executor starts a process only for a task.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        if self.worker_count:
            for channel in self._channels:
                channel.close()  # A running task fails at its next call.
            self._executor.shutdown(cancel_futures=True)

    def run_task(self, method: Callable[..., Result], task: object, *services: object) -> Result:
        """Return `method(worker, task, *services)`. Several threads may call this concurrently.

        A worker process gets proxies of `services`, whose methods run in the calling thread.
        """
        if not self.worker_count:
            return method(self._get_local_worker(), task, *services)
        index = self._free_channel_indices.get()
        channel = self._channels[index]
        try:
            with self._translate_pool_errors():
                future = self._executor.submit(_call_worker_with_proxies, method, task, index, len(services))
                future.add_done_callback(partial(_close_channel_on_failure, channel))
                channel.serve_calls(services)
                return future.result()
        finally:
            self._free_channel_indices.put(index)

    def map_tasks(self, method: Callable[[Worker, Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Yield `method(worker, task)` for each of `tasks`, in input order."""
        if not self.worker_count:
            yield from (method(self._get_local_worker(), task) for task in tasks)
            return
        with self._translate_pool_errors():
            # Two prefetched tasks per worker keep the pool busy and bound the memory held by pending results.
            yield from map_with_prefetch(self._executor, partial(_call_worker, method), tasks, 2 * self.worker_count)

    @contextmanager
    def _translate_pool_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenProcessPool as error:
            raise ComproError(
                f"a worker process terminated unexpectedly with --workers {self.worker_count}; "
                "if it ran out of memory, use a lower value"
            ) from error


def _close_channel_on_failure(channel: Channel, future: Future[Any]) -> None:
    if future.cancelled() or future.exception():
        channel.close()


def _initialize_process(create_worker: Callable[[], object], channels: list[Channel]) -> None:
    global _process_worker, _process_channels
    # Ctrl-C signals the whole process group, and the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _process_worker = create_worker()
    _process_channels = channels


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _call_worker(method: Callable[[Any, Task], Result], task: Task) -> Result:
    return method(_process_worker, task)


def _call_worker_with_proxies(
    method: Callable[..., Result], task: object, channel_index: int, service_count: int
) -> Result:
    with _process_channels[channel_index].open_proxies(service_count) as proxies:
        return method(_process_worker, task, *proxies)
