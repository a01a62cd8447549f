"""Lexically constrained beam search, for the rows that plain beam search does not satisfy.

It uses dynamic beam allocation (Post and Vilar, 2018). Candidates are grouped into banks by the number of constraints
that they meet, and the banks share the beams. At every step some beams have therefore placed the next name or the
verb, and the caption that places them most fluently wins.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from compro_cli.engine.beam_search import BeamSearch, SearchBatch
from compro_cli.engine.decoding import TokenSelection
from compro_cli.engine.lexical_constraints import LexicalConstraints, PartialCaption
from compro_cli.engine.model_runner import DecoderOutput, LogitsQuery
from compro_cli.engine.params import LengthRule, SearchRound
from compro_cli.engine.vocabulary import TokenType, Vocabulary
from compro_cli.signals.constraints import summarize_required_text
from compro_cli.signals.tense import TenseSignal
from compro_cli.text.tagging import TENSES
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.text.words import FUNCTION_WORDS, count_words

_CANDIDATES_PER_BEAM = 3
_NGRAM_PENALTY = 20.0  # Repeating an n-gram is better than failing a hard constraint.
_VERB_PENALTY = 6.0  # For a verb form that would override the requested tense, and for ending without its verb.
_ARTICLE_PENALTY = 6.0  # For "a Whiskers" or "a ocelot".
_EOS_MARGIN = 1.0  # A beam ends naturally if EOS scores at most this far below its best token.
_FREE_WORDS = 10  # Added to the names and the prefix if they need more than the default max_words.
_TENSE_PRECEDENCE = ("be + v", "v", "v-ing", "v-ed", "no v")
# After these, a verb form is a noun or an adjective: "the stands", "a parked car".
_NOUN_CONTEXT_WORDS = frozenset({"", "a", "an", "the", "of", "in", "on", "with", "some", "his", "her", "its", "their"})
_CONJUNCTIONS = frozenset({"and", "that", "while", "who"})


class _Beam(NamedTuple):
    caption: PartialCaption
    has_verb: bool  # True once it has a verb in the requested tense, or if it needs none.

    @property
    def bank(self) -> int:
        return self.caption.name_count + self.has_verb


class _Candidate(NamedTuple):
    score: float
    beam_index: int
    token_id: int
    token_type: int
    logprob: float
    beam: _Beam | None  # The result of appending the token.


_UNUSED_CANDIDATE = _Candidate(-np.inf, 0, 0, TokenType.SUBWORD, 0, None)


class _Row:
    """One row's constraints, and the text of its beams. An unused beam is None."""

    def __init__(self, constraints: LexicalConstraints, tense: str | None) -> None:
        self.constraints = constraints
        self.tense_index = TENSES.index(tense) if tense else None
        overriding_tenses = _TENSE_PRECEDENCE[: _TENSE_PRECEDENCE.index(tense)] if tense else ()
        # Indexed by tense index. The last entry, index -1, is for tokens that are not verbs.
        self.verb_penalties = np.array([_VERB_PENALTY * (name in overriding_tenses) for name in (*TENSES, None)])
        self.beams: list[_Beam | None] = [_Beam(constraints.create_initial_caption(), tense in (None, "no v"))]
        # For each beam, its caption with the next forced token pending: the rest of a phrase, or the next name.
        self.forced_captions: list[PartialCaption | None] = []


class ConstrainedBeamSearch(BeamSearch):
    def __init__(
        self,
        batch: SearchBatch,
        vocabulary: Vocabulary,
        search_round: SearchRound,
        ngram_size: int,
        tokenizer: WordTokenizer | None,
    ) -> None:
        batch = _widen_word_ranges(batch)
        super().__init__(batch, vocabulary, search_round, ngram_size)
        word_ranges = np.hstack([batch.constraints.min_words, batch.constraints.max_words]).tolist()
        self._rows = [
            _Row(
                LexicalConstraints(controls.text, controls.required_names, word_range, vocabulary, tokenizer),
                controls.categorical.get(TenseSignal.name),
            )
            for controls, word_range in zip(batch.controls, word_ranges, strict=True)
        ]
        self._forced_token_ids = np.empty((0, 0), np.int64)

    def select_rows(self, row_indices: np.ndarray) -> None:
        super().select_rows(row_indices)
        self._rows = [self._rows[index] for index in row_indices]

    def build_logits_query(self) -> LogitsQuery:
        allowed_types = super().build_logits_query().logit_bias_index
        self._forced_token_ids = np.full_like(allowed_types, -1)
        for row_index, row in enumerate(self._rows):
            row.forced_captions = [None] * len(row.beams)
            for beam_index, beam in enumerate(row.beams):
                if beam is None:
                    continue
                caption = beam.caption
                allowed_types[row_index, beam_index] &= row.constraints.get_allowed_token_types(caption)
                forced_caption = caption if caption.forced_tokens else row.constraints.append_next_name(caption)
                if forced_caption:
                    row.forced_captions[beam_index] = forced_caption
                    self._forced_token_ids[row_index, beam_index] = forced_caption.forced_tokens[0].token_id
        return LogitsQuery(allowed_types, self._top_k, self._forced_token_ids.clip(0))

    def select_tokens(self, output: DecoderOutput) -> TokenSelection:
        state = self._state
        self._record_gate_logits(output)
        output = self._normalize_with_forced_tokens(output)
        scores = self._score_candidates(output, _NGRAM_PENALTY)
        eos_scores = self._score_eos(output.eos_logprob)

        selections = []
        is_finished = np.zeros(eos_scores.shape, bool)
        is_complete = np.zeros(eos_scores.shape, bool)
        for row_index, row in enumerate(self._rows):
            candidates: list[_Candidate] = []
            for beam_index, beam in enumerate(row.beams):
                if beam is not None:
                    candidates += self._list_candidates(
                        row_index, beam_index, beam, scores[row_index, beam_index], output
                    )
                    is_finished[row_index, beam_index] = row.constraints.can_finish(beam.caption)
                    is_complete[row_index, beam_index] = beam.has_verb
            selections.append(_allocate_beams(candidates, self.beam_count))
            row.beams = [candidate.beam for candidate in selections[-1]]

        # Every possible ending is kept, because a length limit may leave no natural one. Only natural ones end the row.
        is_finished &= np.isfinite(eos_scores)
        self._record_hypotheses(is_finished, eos_scores - _VERB_PENALTY * ~is_complete, output.eos_logprob)
        state.finished_counts += (is_finished & is_complete & (eos_scores >= scores.max(axis=2) - _EOS_MARGIN)).sum(
            axis=1
        )
        is_row_finished = state.finished_counts >= self.beam_count
        values = np.array([[candidate[:-1] for candidate in selection] for selection in selections])
        new_scores, beam_indices, token_ids, token_types, logprobs = values.transpose(2, 0, 1)
        for row_index in np.flatnonzero(is_row_finished).tolist():
            self._rows[row_index].beams = [None] * self.beam_count
            new_scores[row_index] = -np.inf
        return self._extend_beams(
            beam_indices.astype(np.int64),
            token_ids.astype(np.int64),
            token_types.astype(np.int64),
            logprobs,
            new_scores,
        )

    def _normalize_with_forced_tokens(self, output: DecoderOutput) -> DecoderOutput:
        """Add each forced token that is outside the vocabulary to its beam's softmax."""
        if output.forced_logprob is None:
            return output
        is_outside = (self._forced_token_ids >= 0) & ~self._vocabulary.is_predicted[self._forced_token_ids]
        with np.errstate(invalid="ignore"):  # A row's logits may be NaN.
            log_normalizer = np.where(is_outside, np.logaddexp(0, output.forced_logprob), 0)
        return output._replace(
            top_logprobs=output.top_logprobs - log_normalizer[:, :, None],
            eos_logprob=output.eos_logprob - log_normalizer,
            forced_logprob=output.forced_logprob - log_normalizer,
        )

    def _list_candidates(
        self, row_index: int, beam_index: int, beam: _Beam, scores: np.ndarray, output: DecoderOutput
    ) -> Iterator[_Candidate]:
        """Yield a beam's forced token, its best feasible tokens, and its best verb in the requested tense."""
        row = self._rows[row_index]
        forced_caption = row.forced_captions[beam_index]
        if forced_caption and output.forced_logprob is not None:
            logprob = float(output.forced_logprob[row_index, beam_index])
            score = self._state.beams.scores[row_index, beam_index] + logprob
            if not beam.caption.forced_tokens and row.constraints.has_wrong_article(beam.caption):
                score -= _ARTICLE_PENALTY
            token, *remaining_tokens = forced_caption.forced_tokens
            next_beam = _Beam(forced_caption._replace(forced_tokens=tuple(remaining_tokens)), beam.has_verb)
            if np.isfinite(score):
                yield _Candidate(score, beam_index, *token, logprob, next_beam)
        if beam.caption.forced_tokens:
            return

        token_ids = output.top_token_ids[row_index, beam_index]
        char_budget = row.constraints.get_char_budget(beam.caption)
        if char_budget is not None:
            scores = np.where(self._vocabulary.char_counts[token_ids] <= char_budget, scores, -np.inf)
        is_verb = np.zeros(len(token_ids), bool)
        last_word = beam.caption.text.rpartition(" ")[2].lower()
        if row.tense_index is not None and last_word not in _NOUN_CONTEXT_WORDS:
            tense_indices = self._vocabulary.tense_indices[token_ids]
            scores = scores - row.verb_penalties[tense_indices]
            if last_word not in FUNCTION_WORDS or last_word in _CONJUNCTIONS:
                is_verb = tense_indices == row.tense_index

        def iterate_feasible_candidates(ranks: np.ndarray) -> Iterator[_Candidate]:
            for rank in ranks.tolist():
                token_id = int(token_ids[rank])
                caption = row.constraints.append_token(beam.caption, token_id)
                if caption:
                    token_type = self._vocabulary.token_types[token_id]
                    logprob = output.top_logprobs[row_index, beam_index, rank]
                    next_beam = _Beam(caption, beam.has_verb or bool(is_verb[rank]))
                    yield _Candidate(scores[rank], beam_index, token_id, token_type, logprob, next_beam)

        ranks = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
        live_beam_count = len(row.beams) - row.beams.count(None)
        yield from islice(
            iterate_feasible_candidates(ranks), max(_CANDIDATES_PER_BEAM, self.beam_count // live_beam_count)
        )
        if not beam.has_verb:
            yield from islice(iterate_feasible_candidates(ranks[is_verb[ranks]]), 1)


def _allocate_beams(candidates: list[_Candidate], beam_count: int) -> list[_Candidate]:
    """Return `beam_count` distinct candidates, taking the best of each bank in turn, from the highest bank."""
    banks: dict[int, dict[PartialCaption, _Candidate]] = defaultdict(dict)
    for candidate in sorted(candidates, key=lambda candidate: -candidate.score):
        assert candidate.beam is not None
        banks[candidate.beam.bank].setdefault(candidate.beam.caption, candidate)
    interleaved = chain.from_iterable(zip_longest(*(banks[bank].values() for bank in sorted(banks, reverse=True))))
    selected = list(islice(filter(None, interleaved), beam_count))
    return selected + [_UNUSED_CANDIDATE] * (beam_count - len(selected))


def _widen_word_ranges(batch: SearchBatch) -> SearchBatch:
    """Raise each default max_words to fit the required text, and each min_words so that a prefix is continued."""
    constraints = batch.constraints
    min_words = constraints.min_words.copy()
    max_words = constraints.max_words.copy()
    for row_index, controls in enumerate(batch.controls):
        required = summarize_required_text(controls.text.prefix, controls.required_names)
        if controls.length is None or constraints.rule is LengthRule.OFF:
            max_words[row_index] = max(max_words[row_index, 0], required.word_count + _FREE_WORDS)
        if controls.text.prefix and required.leaves_room(int(max_words[row_index, 0]), controls.text.max_chars):
            min_words[row_index] = max(min_words[row_index, 0], count_words(controls.text.prefix) + 1)
    return batch._replace(constraints=replace(constraints, min_words=min_words, max_words=max_words))
