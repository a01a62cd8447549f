"""The KV cache of one batch.

All beams of a caption share one cache row. Each decode step appends one slot per beam, and a tree attention mask lets
a beam attend to the prompt and to its own ancestors. The prompt is therefore computed and stored once, and selecting
beams permutes only the mask.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from compro_cli.engine.session import Session
from compro_cli.formats.graph_io import CacheGatherTensor

SEQUENCE_ALIGNMENT = 8  # CUDA's fused attention kernel accepts a mask only for an aligned number of keys.


class CachePolicy(NamedTuple):
    """Trades the cost of copying the cache against that of computing on empty slots and finished rows."""

    max_growth_steps: int  # The most decode steps for which an allocation adds slots.
    max_finished_fraction: float  # The fraction of finished rows at which they are dropped.


CPU_POLICY = CachePolicy(8, 1 / 8)
CUDA_POLICY = CachePolicy(20, 1 / 2)  # There, a copy takes longer than a decode step.


@dataclass(slots=True)
class KVCache:
    tensors: list[ort.OrtValue]  # Each layer's keys and values: (rows, slots, hidden_size)
    attention_mask: np.ndarray  # (rows, beams, slots)
    used_slot_count: int
    growth_slot_count: int  # The free slots after an allocation.
    position_ids: np.ndarray  # (rows,): the position of each row's next token


@dataclass(frozen=True, slots=True)
class CacheAllocator:
    """Allocates, grows and compacts caches on the device of `gather_session`."""

    gather_session: Session
    tensor_count: int
    zero_slot: np.ndarray  # (1, 1, hidden_size), in the cache's dtype
    policy: CachePolicy

    @property
    def slot_bytes(self) -> int:
        return self.tensor_count * self.zero_slot.nbytes

    def create_cache(
        self, prompt_lengths: np.ndarray, position_count: int, beam_count: int, step_count: int
    ) -> KVCache:
        """Return a cache without tensors, whose first `position_count` slots are those of right-padded prompts."""
        growth_slot_count = min(step_count, self.policy.max_growth_steps) * beam_count
        attention_mask = np.arange(_align_slots(position_count + growth_slot_count)) < prompt_lengths[:, None, None]
        return KVCache([], attention_mask, position_count, growth_slot_count, prompt_lengths)

    def allocate_tensors(self, cache: KVCache) -> None:
        """Give `cache` tensors of zeros. Uninitialized ones might hold a NaN, which propagates from a masked slot."""
        row_count, _, slot_count = cache.attention_mask.shape
        cache.tensors = [ort.OrtValue.ortvalue_from_numpy(self.zero_slot)] * self.tensor_count
        self._gather_slots(cache, np.zeros((row_count, slot_count), np.int64))

    def append_slots(self, cache: KVCache, beam_indices: np.ndarray) -> int:
        """Add a slot for each child of the beams at `beam_indices`, shape (rows, beams). Return the first's index."""
        row_count, beam_count = beam_indices.shape
        # (rows, beams, slots): each selected beam inherits its parent's attention mask.
        cache.attention_mask = cache.attention_mask[np.arange(row_count)[:, None], beam_indices]
        if cache.used_slot_count + beam_count > cache.attention_mask.shape[2]:
            self.compact_cache(cache, np.arange(row_count))
        first_slot = cache.used_slot_count
        cache.used_slot_count += beam_count
        cache.attention_mask[:, :, first_slot : cache.used_slot_count] = np.eye(beam_count, dtype=bool)
        return first_slot

    def compact_cache(self, cache: KVCache, row_indices: np.ndarray) -> None:
        """Keep only `row_indices` and the slots that a beam still attends to, and add free slots."""
        attention_mask = cache.attention_mask[row_indices]
        is_attended = attention_mask.any(axis=1)
        cache.used_slot_count = int(is_attended.sum(axis=1).max())
        kept_slots = np.argsort(~is_attended, axis=1, kind="stable")[:, : cache.used_slot_count]
        padding = (0, _align_slots(cache.used_slot_count + cache.growth_slot_count) - cache.used_slot_count)
        slot_indices = row_indices[:, None] * is_attended.shape[1] + np.pad(kept_slots, ((0, 0), padding))
        self._gather_slots(cache, slot_indices)
        kept_mask = np.take_along_axis(attention_mask, kept_slots[:, None], axis=2)
        cache.attention_mask = np.pad(kept_mask, ((0, 0), (0, 0), padding))
        cache.position_ids = cache.position_ids[row_indices]

    def _gather_slots(self, cache: KVCache, slot_indices: np.ndarray) -> None:
        """Replace the tensors of `cache`, as many in each run as the graph takes."""
        session = self.gather_session
        input_names = [name for name in session.input_names if name != CacheGatherTensor.SLOT_INDICES]
        for start in range(0, self.tensor_count, len(input_names)):
            group = slice(start, start + len(input_names))
            inputs = dict(zip(input_names, cache.tensors[group], strict=True))
            outputs = session.run_graph(
                inputs | {CacheGatherTensor.SLOT_INDICES: slot_indices},
                dict.fromkeys(session.output_names, session.device),
            )
            cache.tensors[group] = outputs.values()


def _align_slots(slot_count: int) -> int:
    return math.ceil(slot_count / SEQUENCE_ALIGNMENT) * SEQUENCE_ALIGNMENT
