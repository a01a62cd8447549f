"""The sampling strategy, which draws REINFORCE's captions under the length rule."""

from dataclasses import dataclass

import numpy as np

from compro_cli.engine.decoding import TokenSelection
from compro_cli.engine.length_constraints import LengthConstraints, WordCountState
from compro_cli.engine.model_runner import DecoderOutput, LogitsQuery
from compro_cli.engine.row_arrays import RowArrays
from compro_cli.engine.vocabulary import Vocabulary

_TOP_K = 8  # Each draw is among this many tokens and EOS.


@dataclass(frozen=True, slots=True)
class SamplingParams:
    sample_count: int  # Per row.
    temperature: float
    rng: np.random.Generator


@dataclass(slots=True)
class SamplingState(RowArrays):
    batch_indices: np.ndarray  # (rows,): each row's index in the original batch
    is_running: np.ndarray  # (rows, samples)
    constraints: LengthConstraints
    word_state: WordCountState


class TopKSampling:
    """Draws independent samples. Those of a row share its KV cache row, as beams do."""

    def __init__(self, constraints: LengthConstraints, vocabulary: Vocabulary, sampling_params: SamplingParams) -> None:
        row_count = len(constraints.min_words)
        self.beam_count = sampling_params.sample_count
        self.expected_step_count = constraints.estimate_token_count()
        self._top_k = min(_TOP_K, len(vocabulary))
        # The token ids of each row's samples, without EOS.
        self.outputs: list[list[list[int]]] = [[[] for _ in range(self.beam_count)] for _ in range(row_count)]
        self._vocabulary = vocabulary
        self._params = sampling_params
        self._state = SamplingState(
            batch_indices=np.arange(row_count),
            is_running=np.ones((row_count, self.beam_count), bool),
            constraints=constraints,
            word_state=WordCountState.create_empty(row_count),
        )

    def build_logits_query(self) -> LogitsQuery:
        return LogitsQuery(self._state.constraints.get_allowed_token_types(self._state.word_state), self._top_k)

    def select_rows(self, row_indices: np.ndarray) -> None:
        self._state = self._state.select_rows(row_indices)

    def select_tokens(self, output: DecoderOutput) -> TokenSelection:
        state = self._state
        row_count, parent_count = output.eos_logprob.shape
        rows = np.arange(row_count)[:, None]
        # Every sample extends the prefill's only beam, and after that itself.
        beam_indices = np.broadcast_to(np.arange(parent_count), state.is_running.shape)
        eos_scores = state.constraints.compute_eos_scores(state.word_state, output.eos_logprob)
        logprobs = np.dstack([eos_scores, output.top_logprobs])[rows, beam_indices]
        # The Gumbel-max trick. Choice 0 is EOS.
        choices = (logprobs / self._params.temperature + self._params.rng.gumbel(size=logprobs.shape)).argmax(axis=2)
        token_ids = output.top_token_ids[rows, beam_indices, choices - 1]
        state.is_running &= choices > 0
        for row, sample in zip(*state.is_running.nonzero(), strict=True):
            self.outputs[state.batch_indices[row]][sample].append(int(token_ids[row, sample]))
        token_types = self._vocabulary.token_types[token_ids]
        state.word_state = state.word_state.select_beams(beam_indices).append_tokens(token_types)
        return TokenSelection(beam_indices, token_ids, np.any(state.is_running, axis=1))
