"""Groups requests into batches that fit the device's memory."""

import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from compro_cli.engine.device_context import DeviceConfig
from compro_cli.engine.length_constraints import DEFAULT_MAX_WORDS
from compro_cli.engine.session import OutOfMemoryError
from compro_cli.progress import log
from compro_cli.signals.collator import Collator
from compro_cli.signals.request import CaptionRequest

Output = TypeVar("Output")


class Scheduler:
    def __init__(self, collator: Collator) -> None:
        self._collator = collator
        self._max_batch_size = sys.maxsize  # Lowered when a batch runs out of memory.

    def run_batches(
        self,
        requests: list[CaptionRequest],
        beam_count: int,
        config: DeviceConfig,
        run_batch: Callable[[list[CaptionRequest]], list[Output]],
    ) -> Iterator[dict[int, Output]]:
        """Yield {request index: output} for each batch. If `run_batch` runs out of memory, halve the batch size."""
        # Sorting by (max_words, prompt length) minimizes padding and decode steps on finished rows.
        sort_keys = [(_get_max_words(request), self._collator.get_prompt_length(request)) for request in requests]
        pending = sorted(range(len(requests)), key=sort_keys.__getitem__)
        while pending:
            indices = pending[: min(config.batch_size, self._max_batch_size)]
            if config.fits_batches_to_memory:
                region_count = max(_count_regions(requests[index]) for index in indices)
                prompt_length = max(sort_keys[index][1] for index in indices)
                del indices[config.memory_estimator.estimate_max_rows(region_count, prompt_length, beam_count) :]
            try:
                outputs = run_batch([requests[index] for index in indices])
            except OutOfMemoryError as error:
                if len(indices) == 1:
                    raise
                self._max_batch_size = len(indices) // 2
                log.warning("%s at batch_size=%d; retrying with %d", error, len(indices), self._max_batch_size)
            else:
                yield dict(zip(indices, outputs, strict=True))
                pending = pending[len(indices) :]


def _count_regions(request: CaptionRequest) -> int:
    """Return an upper bound of the request's regions, in which a region is repeated for each set that contains it."""
    return len(request.image.features) + sum(map(len, request.controls.region_sets))


def _get_max_words(request: CaptionRequest) -> int:
    return request.controls.length.max_words if request.controls.length else DEFAULT_MAX_WORDS
