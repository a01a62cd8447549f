"""The decode loop, which beam search and sampling share on the CPU and on CUDA."""

from typing import NamedTuple, Protocol

import numpy as np

from compro_cli.engine.device_context import DeviceContext, PromptEmbeds
from compro_cli.engine.model_runner import DecoderOutput, LogitsQuery
from compro_cli.signals.collator import PromptInputs


class TokenSelection(NamedTuple):
    beam_indices: np.ndarray  # (rows, beams): the previous step's beam that each beam extends
    token_ids: np.ndarray  # (rows, beams)
    is_row_running: np.ndarray  # (rows,)


class DecodingStrategy(Protocol):
    """Selects tokens, and holds the state of the rows that remain in the batch."""

    beam_count: int
    expected_step_count: int  # The decode steps that most batches need at most. It only sizes the KV cache.

    def build_logits_query(self) -> LogitsQuery:
        """Return the log-probabilities that the next step needs."""

    def select_tokens(self, output: DecoderOutput) -> TokenSelection:
        """Select each beam's next token. The first `output` is the prefill's, and has one beam per row."""

    def select_rows(self, row_indices: np.ndarray) -> None:
        """Drop all rows but `row_indices`."""


def run_decode_loop(context: DeviceContext, prompts: PromptInputs | PromptEmbeds, strategy: DecodingStrategy) -> None:
    """Decode until every row has finished. `strategy` collects the results."""
    max_finished_fraction = context.get_config().max_finished_fraction
    output = context.run_prefill(
        prompts, strategy.beam_count, strategy.expected_step_count, strategy.build_logits_query()
    )
    while True:
        beam_indices, token_ids, is_row_running = strategy.select_tokens(output)
        running_rows = np.flatnonzero(is_row_running)
        if not len(running_rows):
            context.release_batch()
            return
        if len(running_rows) <= (1 - max_finished_fraction) * len(is_row_running):
            strategy.select_rows(running_rows)
            context.select_rows(running_rows)
            beam_indices = beam_indices[running_rows]
            token_ids = token_ids[running_rows]
        output = context.run_decode_step(beam_indices, token_ids, strategy.build_logits_query())
