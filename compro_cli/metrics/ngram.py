"""BLEU-4, ROUGE-L and CIDEr-D as coco-caption defines them, before the conventional multiplication by 100.

These are not calls to pycocoevalcap, which is an optional dependency because it bundles Java programs. Its CIDEr-D also
recomputes document frequencies from the references of each call, whereas REINFORCE scores single captions against the
frequencies of the whole training set. The tests check that the corpus scores equal pycocoevalcap's.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from compro_cli.metrics.tokenizer import Tokens

_MAX_ORDER = 4
_ORDERS = range(1, _MAX_ORDER + 1)
_ROUGE_BETA = 1.2
_CIDER_SIGMA = 6
_CACHE_SIZE = 4096


class BleuScorer:
    """Accumulates the sufficient statistics of corpus-level BLEU-4."""

    def __init__(self) -> None:
        self._match_counts = [0] * _MAX_ORDER
        self._ngram_counts = [0] * _MAX_ORDER
        self._reference_length = 0

    def add_caption(self, hypothesis: Tokens, references: Sequence[Tokens]) -> None:
        """Add the clipped n-gram matches of `hypothesis`, and the closest length among its `references`."""
        reference_ngrams = [_count_ngrams(reference) for reference in references]
        for ngram, count in _count_ngrams(hypothesis).items():
            max_reference_count = max(counts.get(ngram, 0) for counts in reference_ngrams)
            self._match_counts[len(ngram) - 1] += min(count, max_reference_count)
            self._ngram_counts[len(ngram) - 1] += count
        # A tie goes to the shorter reference.
        self._reference_length += min(map(len, references), key=lambda length: (abs(length - len(hypothesis)), length))

    def compute_score(self) -> float:
        # These are coco-caption's smoothing constants.
        match_counts = np.array(self._match_counts) + 1e-15
        ngram_counts = np.array(self._ngram_counts) + 1e-9
        brevity_penalty = math.exp(min(0, 1 - self._reference_length / ngram_counts[0]))
        return float(np.prod(match_counts / ngram_counts) ** (1 / _MAX_ORDER) * brevity_penalty)


class _TfIdfVector(NamedTuple):
    weights: dict[Tokens, float]  # By n-gram.
    norms: list[float]  # By n-gram order.


class CiderScorer:
    def __init__(self, corpus: Iterable[Sequence[Tokens]]) -> None:
        """Compute inverse document frequencies from `corpus`, in which each document is one caption's references."""
        document_frequencies = Counter[Tokens]()
        document_count = 0
        for references in corpus:
            document_frequencies.update(set().union(*map(_count_ngrams, references)))
            document_count += 1
        self._max_idf = math.log(document_count)
        # An n-gram of only one document has the maximum IDF, as an unseen one does, so it needs no entry.
        self._idf_by_ngram = {
            ngram: self._max_idf - math.log(frequency)
            for ngram, frequency in document_frequencies.items()
            if frequency > 1
        }
        self._get_vector = lru_cache(maxsize=_CACHE_SIZE)(self._compute_vector)

    def score_caption(self, hypothesis: Tokens, references: Sequence[Tokens]) -> float:
        """Return the CIDEr-D of `hypothesis` against `references`, from 0 to 10."""
        hypothesis_vector = self._get_vector(hypothesis)
        total = 0.0
        for reference in references:
            length_penalty = math.exp(-((len(hypothesis) - len(reference)) ** 2) / (2 * _CIDER_SIGMA**2))
            total += _sum_clipped_cosines(hypothesis_vector, self._get_vector(reference)) * length_penalty
        return 10 * total / _MAX_ORDER / len(references)

    def _compute_vector(self, tokens: Tokens) -> _TfIdfVector:
        weights = {}
        squared_norms = [0.0] * _MAX_ORDER
        for ngram, count in _count_ngrams(tokens).items():
            weight = count * self._idf_by_ngram.get(ngram, self._max_idf)
            weights[ngram] = weight
            squared_norms[len(ngram) - 1] += weight * weight
        return _TfIdfVector(weights, list(map(math.sqrt, squared_norms)))


def compute_rouge_l(hypothesis: Tokens, references: Sequence[Tokens]) -> float:
    """Return the F-measure of the best precision and the best recall of `hypothesis` among `references`."""
    lcs_lengths = [_compute_lcs_length(hypothesis, reference) for reference in references]
    if not any(lcs_lengths):
        return 0.0
    precision = max(lcs_lengths) / len(hypothesis)
    recall = max(length / max(1, len(reference)) for length, reference in zip(lcs_lengths, references, strict=True))
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


@lru_cache(maxsize=_CACHE_SIZE)
def _count_ngrams(tokens: Tokens) -> Counter[Tokens]:
    return Counter(tokens[start : start + order] for order in _ORDERS for start in range(len(tokens) - order + 1))


def _sum_clipped_cosines(hypothesis: _TfIdfVector, reference: _TfIdfVector) -> float:
    """Sum the cosine similarities of all n-gram orders, with each `hypothesis` weight clipped to `reference`'s."""
    total = 0.0
    for ngram, hypothesis_weight in hypothesis.weights.items():
        reference_weight = reference.weights.get(ngram)
        if reference_weight:
            order_index = len(ngram) - 1
            norm_product = hypothesis.norms[order_index] * reference.norms[order_index]
            total += min(hypothesis_weight, reference_weight) * reference_weight / norm_product
    return total


def _compute_lcs_length(hypothesis: Tokens, reference: Tokens) -> int:
    """Return the length of the longest common subsequence, by bit-parallel dynamic programming."""
    position_masks: dict[str, int] = {}
    for position, token in enumerate(reference):
        position_masks[token] = position_masks.get(token, 0) | 1 << position
    full_mask = (1 << len(reference)) - 1
    # One row of the table: bit i is 0 if the row's value increases at reference position i.
    row_bits = full_mask
    for token in hypothesis:
        match_bits = row_bits & position_masks.get(token, 0)
        row_bits = ((row_bits + match_bits) | (row_bits - match_bits)) & full_mask
    return len(reference) - row_bits.bit_count()
