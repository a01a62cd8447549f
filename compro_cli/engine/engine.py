"""The engine: a bundle loaded on a device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from compro_cli.devices import CPU, CudaError, Device, has_nvidia_driver
from compro_cli.engine.beam_search import GenerationOutput
from compro_cli.engine.device_context import DeviceConfig, DeviceContext
from compro_cli.engine.generator import CaptionGenerator, load_feature_table
from compro_cli.engine.memory import MemoryEstimator, MemorySemaphore, get_memory_budget
from compro_cli.engine.model_runner import ModelRunner
from compro_cli.engine.params import EngineConfig, Search, plan_search_rounds
from compro_cli.engine.sampling import SamplingParams
from compro_cli.engine.session import SessionConfig
from compro_cli.formats.bundle import Bundle
from compro_cli.progress import log
from compro_cli.signals.request import CaptionRequest


class Engine:
    """Several threads may use it concurrently, each with a batch in flight."""

    def __init__(self, bundle: Bundle, device: Device, config: EngineConfig) -> None:
        self.device = device
        self.precision = config.resolve_precision(device)
        self.batch_size = config.resolve_batch_size(device)
        self.generator = CaptionGenerator(bundle)
        self.vocabulary = self.generator.vocabulary
        logit_bias_table = self.vocabulary.build_logit_bias_table()
        self._runner = ModelRunner(bundle, device, self.precision, logit_bias_table, SessionConfig(config.thread_count))
        allocator = self._runner.cache_allocator
        budget_bytes = get_memory_budget(device)
        self._semaphore = MemorySemaphore(budget_bytes)
        self._device_config = DeviceConfig(
            batch_size=self.batch_size,
            fits_batches_to_memory=config.batch_size is None,
            memory_estimator=MemoryEstimator(
                bundle.config,
                len(self.vocabulary),
                allocator.slot_bytes,
                allocator.policy.max_growth_steps,
                budget_bytes,
            ),
            max_finished_fraction=allocator.policy.max_finished_fraction,
            feature_dtype=self._runner.feature_dtype,
        )

    @property
    def busy_seconds(self) -> float:
        """The time during which a batch has been in flight."""
        return self._semaphore.busy_seconds

    @contextmanager
    def open_context(self) -> Iterator[DeviceContext]:
        context = DeviceContext(self._runner, self._device_config, self._semaphore)
        try:
            yield context
        finally:
            context.release_batch()

    def generate_batches(
        self, requests: list[CaptionRequest], search_params: Search
    ) -> Iterator[dict[int, GenerationOutput]]:
        """Run plain beam search on `requests` in this process, and yield {request index: output} for each batch."""
        with self.open_context() as context:
            feature_table = load_feature_table(context, requests)
            search_round = plan_search_rounds(search_params)[0]
            yield from self.generator.generate_batches(context, feature_table, requests, search_params, search_round)

    def sample_tokens(
        self, requests: list[CaptionRequest], prompt_embeds: np.ndarray, sampling_params: SamplingParams
    ) -> list[list[list[int]]]:
        """Run `CaptionGenerator.sample_tokens` in this process."""
        with self.open_context() as context:
            return self.generator.sample_tokens(context, requests, prompt_embeds, sampling_params)


def load_engine(bundle: Bundle, config: EngineConfig) -> Engine:
    """Load `bundle` on `config.device`. Only if that is None does a CUDA failure fall back to the CPU."""
    if config.device is not None:
        return Engine(bundle, config.device, config)
    if config.allows_cuda and has_nvidia_driver():
        try:
            return Engine(bundle, Device("cuda"), config)
        except CudaError as error:
            log.warning("using the CPU. %s", error)
    return Engine(bundle, CPU, config)
