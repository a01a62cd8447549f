"""Grounding: the alignment of a caption's noun phrases with its region sets, from the gate's logits."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from compro_cli.text.phrases import find_noun_phrases
from compro_cli.text.words import count_words

_CONNECTORS = (" of ", "'s ", " and ")  # These may join two noun phrases of one set: "a pile of leaves".


class Span(NamedTuple):
    set_index: int
    start: int  # Character offsets in the caption.
    end: int


class _Alignment(NamedTuple):
    score: float
    set_by_phrase: dict[int, int]


def align_phrases_to_sets(caption: str, gate_logits: np.ndarray) -> list[Span]:
    """Return the span of each set that `caption` mentions, in order.

    `gate_logits` has shape (word_count, set_count): the log-odds that a word refers to that set rather than to none.
    """
    phrases = find_noun_phrases(caption)
    # GPT-2 is causal, so only the last word's logits reflect the whole phrase.
    scores = gate_logits[[count_words(caption[: phrase.end]) - 1 for phrase in phrases]].tolist()
    set_by_phrase = _find_best_alignment(scores)

    # Extend each aligned phrase over connected phrases, first rightwards and then leftwards.
    adjacent_pairs = list(pairwise(range(len(phrases))))
    for index, neighbor in [*((right, left) for left, right in adjacent_pairs), *reversed(adjacent_pairs)]:
        if index in set_by_phrase or neighbor not in set_by_phrase:
            continue
        left, right = sorted((index, neighbor))
        is_connected = caption[phrases[left].end : phrases[right].start] in _CONNECTORS
        if is_connected and scores[index][set_by_phrase[neighbor]] > 0:
            set_by_phrase[index] = set_by_phrase[neighbor]

    spans: dict[int, Span] = {}
    for index, set_index in sorted(set_by_phrase.items()):
        start = spans[set_index].start if set_index in spans else phrases[index].start
        spans[set_index] = Span(set_index, start, phrases[index].end)
    return list(spans.values())


def _find_best_alignment(scores: list[list[float]]) -> dict[int, int]:
    """Return the monotonic one-to-one {phrase index: set index} with the highest total of `scores`."""
    set_count = len(scores[0]) if scores else 0
    # best[n] is the best alignment of the phrases so far with the first n sets.
    best = [_Alignment(0, {})] * (set_count + 1)
    for phrase_index, phrase_scores in enumerate(scores):
        previous = best
        best = previous[:1]
        for set_index, score in enumerate(phrase_scores):
            prefix = previous[set_index]
            matched = _Alignment(prefix.score + score, prefix.set_by_phrase | {phrase_index: set_index})
            best.append(max(best[set_index], previous[set_index + 1], matched, key=lambda alignment: alignment.score))
    return best[-1].set_by_phrase
