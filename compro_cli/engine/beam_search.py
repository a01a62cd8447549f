"""The beam-search strategy.

It selects the same beams as transformers' `generate` with `early_stopping=True`: a beam finishes when EOS ranks among
a step's best candidates, a row ends once `beams` have finished, and finished beams rank by their mean score per token.
It is not a library call because no ONNX decoder accepts prompt embeddings or shares a cache row between beams.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from compro_cli.engine.decoding import TokenSelection
from compro_cli.engine.length_constraints import LengthConstraints, WordCountState
from compro_cli.engine.model_runner import DecoderOutput, LogitsQuery
from compro_cli.engine.params import SearchRound
from compro_cli.engine.repetition import compute_ngram_ban_mask, compute_presence_penalty
from compro_cli.engine.row_arrays import RowArrays
from compro_cli.engine.vocabulary import TokenType, Vocabulary
from compro_cli.signals.collator import PromptInputs, pad_sequences
from compro_cli.signals.request import Controls


class Hypothesis(NamedTuple):
    """A finished beam."""

    text: str
    score: float  # The mean per token, EOS included, after penalties and decay.
    avg_logprob: float  # The same, before them.
    reached_max_words: bool
    gate_logits: np.ndarray | None  # (words, sets)


class GenerationOutput(NamedTuple):
    controls: Controls  # The request's, with its region sets in the order of the prompt.
    hypotheses: list[Hypothesis]  # Best first. Empty if no beam finished, as when the logits are not finite.


class SearchBatch(NamedTuple):
    controls: list[Controls]
    inputs: PromptInputs
    constraints: LengthConstraints


@dataclass(slots=True)
class Beams(RowArrays):
    """The unfinished beams. The first two axes of each array are (rows, beams)."""

    scores: np.ndarray  # -inf marks an unused beam.
    logprobs: np.ndarray  # The scores without penalties.
    token_ids: np.ndarray  # (rows, beams, steps)
    gate_logits: np.ndarray  # (rows, beams, steps, sets), indexed by word.
    word_state: WordCountState


@dataclass(slots=True)
class BeamSearchState(RowArrays):
    batch_indices: np.ndarray  # (rows,): each row's index in the original batch
    finished_counts: np.ndarray  # (rows,)
    gate_keys: np.ndarray  # (rows, sets, gate_size), set by the prefill.
    constraints: LengthConstraints
    beams: Beams


class BeamSearch:
    def __init__(self, batch: SearchBatch, vocabulary: Vocabulary, search_round: SearchRound, ngram_size: int) -> None:
        """`ngram_size` is that of the repetition rules, which 0 disables."""
        row_count = len(batch.controls)
        self.beam_count = search_round.beam_count
        self.expected_step_count = batch.constraints.estimate_token_count()
        self._top_k = min(search_round.top_k, len(vocabulary))
        self._batch = batch
        self._vocabulary = vocabulary
        self._ngram_size = ngram_size
        self._hypotheses: list[list[Hypothesis]] = [[] for _ in range(row_count)]
        max_set_count = max(len(controls.region_sets) for controls in batch.controls)
        self._state = BeamSearchState(
            batch_indices=np.arange(row_count),
            finished_counts=np.zeros(row_count, np.int64),
            gate_keys=np.empty((row_count, 0, 0), np.float32),
            constraints=batch.constraints,
            beams=Beams(
                scores=np.zeros((row_count, 1)),
                logprobs=np.zeros((row_count, 1)),
                token_ids=np.empty((row_count, 1, 0), np.int64),
                gate_logits=np.empty((row_count, 1, 0, max_set_count), np.float32),
                word_state=WordCountState.create_empty(row_count),
            ),
        )

    def get_outputs(self) -> list[GenerationOutput]:
        return [
            GenerationOutput(controls, sorted(hypotheses, key=lambda hypothesis: -hypothesis.score))
            for controls, hypotheses in zip(self._batch.controls, self._hypotheses, strict=True)
        ]

    def build_logits_query(self) -> LogitsQuery:
        return LogitsQuery(self._state.constraints.get_allowed_token_types(self._state.beams.word_state), self._top_k)

    def select_rows(self, row_indices: np.ndarray) -> None:
        self._state = self._state.select_rows(row_indices)

    def select_tokens(self, output: DecoderOutput) -> TokenSelection:
        state = self._state
        self._record_gate_logits(output)
        rows = np.arange(len(state.batch_indices))[:, None]
        scores = self._score_candidates(output).reshape(len(rows), -1)
        selected = np.argsort(-scores, axis=1, kind="stable")[:, : self.beam_count]
        scores = scores[rows, selected]

        eos_scores = self._score_eos(output.eos_logprob)
        eos_ranks = (np.hstack([scores, eos_scores])[:, None, :] > eos_scores[:, :, None]).sum(axis=2)
        is_finished = (eos_ranks < self.beam_count) & np.isfinite(eos_scores)
        self._record_hypotheses(is_finished, eos_scores, output.eos_logprob)
        state.finished_counts += is_finished.sum(axis=1)

        beam_indices, ranks = np.divmod(selected, self._top_k)
        token_ids = output.top_token_ids[rows, beam_indices, ranks]
        return self._extend_beams(
            beam_indices,
            token_ids,
            self._vocabulary.token_types[token_ids],
            output.top_logprobs[rows, beam_indices, ranks],
            np.where(state.finished_counts[:, None] < self.beam_count, scores, -np.inf),
        )

    def _extend_beams(
        self,
        beam_indices: np.ndarray,
        token_ids: np.ndarray,
        token_types: np.ndarray,
        token_logprobs: np.ndarray,
        scores: np.ndarray,
    ) -> TokenSelection:
        """Replace the beams with those at `beam_indices`, each extended by a token. All shapes are (rows, beams)."""
        beams = self._state.beams.select_beams(beam_indices)
        beams.scores = scores
        beams.logprobs += token_logprobs
        beams.token_ids = np.concatenate([beams.token_ids, token_ids[:, :, None]], axis=2)
        beams.word_state = beams.word_state.append_tokens(token_types)
        self._state.beams = beams
        return TokenSelection(beam_indices, token_ids, np.isfinite(scores).any(axis=1))

    def _record_gate_logits(self, output: DecoderOutput) -> None:
        """Store the gate logits of each beam's last token as those of its last word."""
        if output.gate_queries is None:
            return
        beams = self._state.beams
        if output.gate_keys is not None:  # Only the prefill returns them.
            row_keys = [keys[self._batch.inputs.get_key_positions(row)] for row, keys in enumerate(output.gate_keys)]
            self._state.gate_keys = pad_sequences(row_keys, 0)
            return
        logits = (output.gate_queries @ self._state.gate_keys.mT)[:, :, None]
        beams.gate_logits = np.concatenate([beams.gate_logits, logits], axis=2)
        # Punctuation must not overwrite its word's logits, so it writes to the last index, which no word uses.
        is_punctuation = beams.word_state.last_token_types == TokenType.PUNCTUATION
        word_indices = np.where(is_punctuation, -1, beams.word_state.word_counts - 1)
        np.put_along_axis(beams.gate_logits, word_indices[:, :, None, None], logits, axis=2)

    def _score_candidates(self, output: DecoderOutput, ban_penalty: float = np.inf) -> np.ndarray:
        """Return the score of each beam with each candidate, shape (rows, beams, top_k), after repetition penalties."""
        beams = self._state.beams
        scores = beams.scores[:, :, None] + output.top_logprobs
        if self._ngram_size:
            is_banned = compute_ngram_ban_mask(beams.token_ids, output.top_token_ids, self._ngram_size)
            # A beam whose every candidate is banned keeps them all, so that it can still reach min_words.
            is_banned &= ~(is_banned | np.isneginf(output.top_logprobs)).all(axis=2, keepdims=True)
            penalties = compute_presence_penalty(beams.token_ids, output.top_token_ids, self._vocabulary)
            scores -= np.where(is_banned, ban_penalty, penalties)
        return np.fmax(scores, -np.inf)  # fmax replaces NaN with -inf.

    def _score_eos(self, eos_logprob: np.ndarray) -> np.ndarray:
        """Return the score of each beam if it finishes now, shape (rows, beams), or -inf if it may not."""
        beams = self._state.beams
        return np.fmax(
            beams.scores + self._state.constraints.compute_eos_scores(beams.word_state, eos_logprob), -np.inf
        )

    def _record_hypotheses(self, is_finished: np.ndarray, eos_scores: np.ndarray, eos_logprob: np.ndarray) -> None:
        """Add each beam for which `is_finished`, shape (rows, beams), to its row's hypotheses."""
        state = self._state
        beams = state.beams
        token_count = beams.token_ids.shape[2] + 1
        for batch_index, token_ids, score, avg_logprob, is_truncated, word_count, gate_logits in zip(
            state.batch_indices[is_finished.nonzero()[0]].tolist(),
            beams.token_ids[is_finished].tolist(),
            (eos_scores[is_finished] / token_count).tolist(),
            ((beams.logprobs + eos_logprob)[is_finished] / token_count).tolist(),
            state.constraints.is_truncated(beams.word_state, eos_logprob)[is_finished].tolist(),
            beams.word_state.word_counts[is_finished].tolist(),
            beams.gate_logits[is_finished],
            strict=True,
        ):
            gate_logits = gate_logits[:word_count, : len(self._batch.controls[batch_index].region_sets)]
            text = self._vocabulary.decode_tokens(token_ids)
            hypothesis = Hypothesis(text, score, avg_logprob, is_truncated, gate_logits if gate_logits.size else None)
            self._hypotheses[batch_index].append(hypothesis)
