"""An image that the layout and import tests store in each format and expect to read back."""

import numpy as np

from compro_cli.features.store import FeatureStore

FEATURES = np.arange(24, dtype=np.float32).reshape(3, 8)
BOXES = np.float32([[0, 0, 40, 30], [5, 5, 20, 10], [10, 0, 30, 15]])
SIZE = [40, 30]
CLASSES_TEXT = "__background__\ndog,puppy\nkite\n"
CLASS_IDS = np.int64([1, 0, 1])
LABELS = ["kite", "dog", "kite"]


def assert_contains_reference_image(source, size=None, labels=None, boxes=BOXES):
    """Assert that image 7 in `source` has FEATURES and the given `size`, `labels` and `boxes`."""
    with FeatureStore(source) as store:
        image = store.read_image("7")
    np.testing.assert_array_equal(image.features, FEATURES)
    np.testing.assert_array_equal(image.boxes, boxes)
    np.testing.assert_array_equal(image.size, size)
    assert image.labels == labels
