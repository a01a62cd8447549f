"""Noun agreement: the Needleman-Wunsch score (NW) and the soft IoU of the paper Show, Control and Tell.

NW is not a library call because sequence alignment libraries score a fixed alphabet, whereas the substitution scores
here are word similarities that differ for each pair of captions.

Every `similarities` matrix has shape (reference_count, hypothesis_count) and values in [-1, 1].
"""

from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from compro_cli.text.tagging import extract_nouns
from compro_cli.text.vectors import WordVectors

_GAP_PENALTY = 1.0


def compute_noun_agreement(
    metric: Callable[[np.ndarray], float], caption: str, references: Sequence[str], vectors: WordVectors
) -> float:
    """Return the mean `metric` between the nouns of `caption` and those of each of `references`.

    `metric` is `compute_needleman_wunsch` or `compute_soft_iou`.
    """
    caption_nouns = extract_nouns(caption)
    return fmean(
        metric(vectors.compute_similarities(extract_nouns(reference), caption_nouns)) for reference in references
    )


def compute_needleman_wunsch(similarities: np.ndarray) -> float:
    """Return the score of the best global alignment under `similarities`, divided by the larger noun count."""
    reference_count, hypothesis_count = similarities.shape
    scores = [-gap_count * _GAP_PENALTY for gap_count in range(hypothesis_count + 1)]
    for row_similarities in similarities.tolist():
        previous_scores = scores
        scores = [previous_scores[0] - _GAP_PENALTY]
        for index, similarity in enumerate(row_similarities):
            match_score = previous_scores[index] + similarity
            gap_score = max(previous_scores[index + 1], scores[index]) - _GAP_PENALTY
            scores.append(max(match_score, gap_score))
    return scores[-1] / max(reference_count, hypothesis_count, 1)


def compute_soft_iou(similarities: np.ndarray) -> float:
    """Return the intersection over union, where the intersection is the best assignment under `similarities`."""
    # scipy is slow to import, and captioning needs it only for rows with regions.
    from scipy.optimize import linear_sum_assignment

    reference_count, hypothesis_count = similarities.shape
    if not reference_count:
        return 1.0
    match_weights = (similarities + 1) / 2
    intersection = float(match_weights[linear_sum_assignment(match_weights, maximize=True)].sum())
    return intersection / (reference_count + hypothesis_count - intersection)
