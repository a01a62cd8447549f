"""The boundary between the search and the device.

Only arrays cross it, so a worker process can call a context through a proxy, and the engine's process runs no Python
per row.
"""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from compro_cli.engine.kv_cache import KVCache
from compro_cli.engine.memory import MemoryEstimator, MemorySemaphore
from compro_cli.engine.model_runner import DecoderOutput, LogitsQuery, ModelRunner
from compro_cli.engine.session import to_ort_value
from compro_cli.signals.collator import PromptInputs, SorterInputs


class DeviceConfig(NamedTuple):
    """What a search must know about the device."""

    batch_size: int
    fits_batches_to_memory: bool  # False if the user chose `batch_size`.
    memory_estimator: MemoryEstimator
    max_finished_fraction: float
    feature_dtype: np.dtype


class PromptEmbeds(NamedTuple):
    """Prompts that do not come from the bundle's prompt network."""

    embeds: np.ndarray  # (rows, positions, hidden_size)
    prompt_lengths: np.ndarray


class DeviceContext:
    """One client's state on the device: its features, and the KV cache of its current batch."""

    _features: ort.OrtValue
    _cache: KVCache

    def __init__(self, runner: ModelRunner, config: DeviceConfig, semaphore: MemorySemaphore) -> None:
        self._runner = runner
        self._config = config
        self._semaphore = semaphore
        self._batch_resources = ExitStack()

    def get_config(self) -> DeviceConfig:
        return self._config

    def load_features(self, features: np.ndarray) -> None:
        """Load the array of the FeatureTable with which the following prompts are collated."""
        self._features = self._runner.load_features(features)

    def compute_position_logits(self, inputs: SorterInputs) -> np.ndarray:
        return self._runner.compute_position_logits(inputs)

    def run_prefill(
        self, prompts: PromptInputs | PromptEmbeds, beam_count: int, step_count: int, query: LogitsQuery
    ) -> DecoderOutput:
        """Start a batch in place of the current one, once the device has memory for it."""
        self.release_batch()
        lengths = prompts.prompt_lengths
        region_count = prompts.features.shape[1] if isinstance(prompts, PromptInputs) else 0
        row_bytes = self._config.memory_estimator.estimate_row_bytes(region_count, int(lengths.max()), beam_count)
        self._batch_resources.enter_context(self._semaphore.reserve_bytes(len(lengths) * row_bytes))
        if isinstance(prompts, PromptInputs):
            embeds = self._runner.encode_prompts(prompts, self._features)
        else:
            embeds = to_ort_value(prompts.embeds, self._runner.device)
        self._cache, output = self._runner.run_prefill(embeds, lengths, beam_count, step_count, query)
        self._batch_resources.callback(self._cache.tensors.clear)
        return output

    def run_decode_step(self, beam_indices: np.ndarray, input_ids: np.ndarray, query: LogitsQuery) -> DecoderOutput:
        return self._runner.run_decode_step(self._cache, beam_indices, input_ids, query)

    def select_rows(self, row_indices: np.ndarray) -> None:
        """Drop all rows of the current batch but `row_indices`."""
        self._runner.cache_allocator.compact_cache(self._cache, row_indices)

    def release_batch(self) -> None:
        """Free the memory of the current batch, if there is one."""
        self._batch_resources.close()
