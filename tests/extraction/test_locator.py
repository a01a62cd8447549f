import numpy as np
import pytest

from compro_cli.extraction.config import LOCATOR
from compro_cli.extraction.images import read_image
from compro_cli.extraction.locator import NameLocator, is_plural_name, select_boxes

# Boxes 0 and 1 overlap. The others are disjoint.
BOXES = np.float32([[0, 0, 10, 10], [1, 0, 10, 10], *([10 * index, 0, 10 * index + 5, 5] for index in range(2, 7))])


@pytest.mark.parametrize(
    ("name", "scores", "expected_indices"),
    [
        ("tree", [0.8, 0.9, 0.7, 0.7, 0.7, 0.7, 0.7], [1]),
        ("grass", [0.8, 0.9, 0.7, 0.7, 0.7, 0.7, 0.7], [1]),
        ("palm trees", [0.8, 0.9, 0.7, 0.7, 0.7, 0.7, 0.7], [1, 2, 3, 4]),
        ("children", [0.8, 0.9, 0.1, 0.1, 0.1, 0.1, 0.7], [1, 6]),
        ("trees", [0.9 * LOCATOR.min_score] * 7, []),
    ],
)
def test_select_boxes_gives_plural_names_several_instances(name, scores, expected_indices):
    np.testing.assert_array_equal(select_boxes(BOXES, np.array(scores), is_plural_name(name)), BOXES[expected_indices])


@pytest.mark.slow
def test_locate_names_is_independent_of_other_names(demo_image_directory):
    image = read_image(demo_image_directory / "coffee.png").pixels
    locator = NameLocator("cpu")
    giraffe_boxes, saucer_boxes, _ = locator.locate_names(image, ["giraffe", "saucer", "very " * 40 + "long name"])
    assert len(giraffe_boxes) == 0
    np.testing.assert_allclose(saucer_boxes, [[0.13, 0.17, 0.8, 0.97]], atol=0.1)
    np.testing.assert_array_equal(locator.locate_names(image, ["saucer"]), [saucer_boxes])
