"""The device memory of batches: what one needs, and how many may be in flight."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from compro_cli.devices import CPU, Device, get_free_cuda_bytes
from compro_cli.formats.manifests import ModelConfig

_CPU_BUDGET_BYTES = 1408 << 20
_CUDA_MEMORY_FRACTION = 0.5  # Of the free memory. onnxruntime's arenas reserve more than they use.
_MIN_BATCHES_IN_FLIGHT = 2
_FLOAT_BYTES = 4
_EXTRA_SLOT_COUNT = 30  # A compacted cache also keeps the slots of its beams' tokens.


@dataclass(frozen=True, slots=True)
class MemoryEstimator:
    config: ModelConfig
    vocabulary_size: int
    cache_slot_bytes: int
    cache_growth_steps: int
    budget_bytes: float

    def estimate_row_bytes(self, region_count: int, prompt_length: int, beam_count: int) -> int:
        """Return the bytes of one row's KV cache, logits and prompt network activations."""
        position_count = region_count + prompt_length
        slot_count = prompt_length + _EXTRA_SLOT_COUNT + self.cache_growth_steps * beam_count
        logit_count = 3 * beam_count * self.vocabulary_size
        activation_count = 2 * region_count * self.config.feature_dim
        activation_count += position_count * (6 * self.config.hidden_size + 2 * self.config.head_count * position_count)
        return slot_count * self.cache_slot_bytes + _FLOAT_BYTES * (logit_count + activation_count)

    def estimate_max_rows(self, region_count: int, prompt_length: int, beam_count: int) -> int:
        """Return the most rows of a batch that leaves room in `budget_bytes` for another one."""
        row_bytes = self.estimate_row_bytes(region_count, prompt_length, beam_count)
        return max(1, int(self.budget_bytes / _MIN_BATCHES_IN_FLIGHT / row_bytes))


def get_memory_budget(device: Device) -> float:
    """Return the bytes that all batches in flight may use on `device`."""
    return _CPU_BUDGET_BYTES if device == CPU else _CUDA_MEMORY_FRACTION * get_free_cuda_bytes(device)


class MemorySemaphore:
    """Admits batches while their total bytes fit in a budget. A larger batch runs alone."""

    def __init__(self, budget_bytes: float) -> None:
        self.busy_seconds = 0.0  # The time with at least one batch admitted.
        self._budget_bytes = budget_bytes
        self._reserved_bytes = 0
        self._busy_start_time = 0.0
        self._condition = threading.Condition()

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(
                lambda: not self._reserved_bytes or self._reserved_bytes + byte_count <= self._budget_bytes
            )
            if not self._reserved_bytes:
                self._busy_start_time = time.perf_counter()
            self._reserved_bytes += byte_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                if not self._reserved_bytes:
                    self.busy_seconds += time.perf_counter() - self._busy_start_time
                self._condition.notify_all()
