import numpy as np
import pytest

from compro_cli.bundle_cache import resolve_checkpoint
from compro_cli.engine.device_context import DeviceConfig
from compro_cli.engine.memory import MemoryEstimator
from compro_cli.engine.scheduler import Scheduler
from compro_cli.engine.session import OutOfMemoryError
from compro_cli.formats.manifests import CheckpointManifest
from compro_cli.signals.collator import Collator

CONFIG = CheckpointManifest.load(resolve_checkpoint("base")).config


def create_device_config(batch_size, budget_bytes=1 << 30):
    return DeviceConfig(batch_size, True, MemoryEstimator(CONFIG, 100, 1000, 8, budget_bytes), 0.5, np.float32)


def create_batch_runner(max_row_count):
    def run_batch(batch):
        if len(batch) > max_row_count:
            raise OutOfMemoryError("cpu is out of memory")
        return batch

    return run_batch


def test_scheduler_sorts_by_max_words(requests):
    batches = Scheduler(Collator(CONFIG)).run_batches(requests, 5, create_device_config(4), create_batch_runner(4))
    assert [list(batch) for batch in batches] == [[4, 2, 5, 3], [1, 0]]


def test_scheduler_halves_batch_size_when_out_of_memory(requests):
    scheduler = Scheduler(Collator(CONFIG))
    batches = list(scheduler.run_batches(requests, 5, create_device_config(6), create_batch_runner(2)))
    later_batches = scheduler.run_batches(requests, 5, create_device_config(6), create_batch_runner(6))
    assert list(map(len, batches)) == list(map(len, later_batches)) == [1] * 6
    assert sorted(index for batch in batches for index in batch) == list(range(len(requests)))
    assert all(output is requests[index] for batch in batches for index, output in batch.items())


def test_scheduler_raises_when_one_row_does_not_fit(requests):
    with pytest.raises(OutOfMemoryError, match="out of memory"):
        list(Scheduler(Collator(CONFIG)).run_batches(requests, 5, create_device_config(6), create_batch_runner(0)))


@pytest.mark.parametrize(("budget_bytes", "expected"), [(1, [1] * 6), (1 << 30, [6])])
def test_scheduler_fits_batches_to_memory_budget(requests, budget_bytes, expected):
    config = create_device_config(6, budget_bytes)
    batches = Scheduler(Collator(CONFIG)).run_batches(requests, 5, config, create_batch_runner(6))
    assert list(map(len, batches)) == expected
