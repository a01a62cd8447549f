import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from compro_cli.errors import ComproError, RowError
from compro_cli.parallel import WorkerPool, map_in_threads, map_with_prefetch


def test_map_with_prefetch_bounds_submitted_tasks():
    tasks = iter(range(10))
    with ThreadPoolExecutor(2) as executor:
        assert next(map_with_prefetch(executor, str, tasks, 3)) == "0"
    assert next(tasks) == 4


def test_map_in_threads_yields_row_errors_in_order():
    def reject_odd_number(number):
        if number % 2:
            raise RowError(f"{number} is odd")
        return number

    assert list(map(str, map_in_threads(reject_odd_number, range(4), 2, 2))) == ["0", "1 is odd", "2", "3 is odd"]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_worker_pool_maps_in_order(worker_count):
    with WorkerPool(worker_count, str) as pool:
        assert list(pool.map_tasks(str.join, ["ab", "c", "def"])) == ["ab", "c", "def"]


def test_worker_pool_reports_terminated_worker():
    with (
        WorkerPool(1, partial(os._exit, 1)) as pool,
        pytest.raises(ComproError, match="terminated unexpectedly with --workers 1"),
    ):
        pool.run_task(str.join, "ab")


def double_last_item(worker, task, items):
    items.append(task)
    with pytest.raises(ValueError, match="not in list"):
        items.index("absent")
    return items.pop() * 2, items.pop()


def exit_after_call(worker, task, items):
    items.append(task)
    os._exit(1)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_worker_pool_runs_service_calls_in_parent(worker_count):
    items = ["first", "second"]
    with WorkerPool(worker_count, str) as pool:
        assert pool.run_task(double_last_item, b"x" * 10_000_000, items) == (b"x" * 20_000_000, "second")
        assert pool.run_task(double_last_item, "y", items) == ("yy", "first")
    assert items == []


def test_worker_pool_reports_worker_that_terminates_during_task():
    items = []
    with WorkerPool(1, str) as pool, pytest.raises(ComproError, match="terminated unexpectedly"):
        pool.run_task(exit_after_call, "x", items)
    assert items == ["x"]
