import numpy as np
import pytest

from compro_cli.features.image_features import ImageFeatures

FEATURES = np.arange(12, dtype=np.float32).reshape(2, 6)
BOXES = np.float32([[0, 0, 4, 3], [1, 1, 2, 2]])


@pytest.mark.parametrize(
    "expected",
    [
        ImageFeatures("é/1", FEATURES, BOXES, np.array([4, 3]), ["café", ""]),
        ImageFeatures("1", FEATURES),
        ImageFeatures("1", FEATURES.T),
        ImageFeatures("1", FEATURES, FEATURES[:, :4]),
    ],
    ids=["all_fields", "features_only", "transposed", "sliced"],
)
def test_serialization_round_trip(expected):
    actual = ImageFeatures.from_bytes(expected.to_bytes())
    assert actual.image_id == expected.image_id
    assert actual.labels == expected.labels
    for name in ("features", "boxes", "size"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
