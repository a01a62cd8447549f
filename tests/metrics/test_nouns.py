import numpy as np
import pytest

from compro_cli.metrics.nouns import compute_needleman_wunsch, compute_soft_iou


@pytest.mark.parametrize(
    ("similarities", "expected_nw", "expected_iou"),
    [
        (np.eye(2), 1, 1),
        (np.eye(2)[::-1], 0, 1),
        (np.array([[1.0, 0, 0]]), -1 / 3, 1 / 3),
        (np.array([[0.5]]), 0.5, 0.6),
        (np.empty((0, 0)), 0, 1),
        (np.empty((2, 0)), -1, 0),
        (np.empty((0, 2)), -1, 1),
    ],
)
def test_noun_metrics_match_expected_scores(similarities, expected_nw, expected_iou):
    assert compute_needleman_wunsch(similarities) == pytest.approx(expected_nw)
    assert compute_soft_iou(similarities) == pytest.approx(expected_iou)
