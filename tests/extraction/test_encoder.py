import numpy as np
import pytest

from compro_cli.extraction.config import WHOLE_IMAGE_BOX
from compro_cli.extraction.encoder import RegionEncoder, compute_patch_coverage
from compro_cli.extraction.images import read_image
from compro_cli.features.statistics import normalize_vectors
from compro_cli.formats.manifests import Precision


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "min_cosine"), [(Precision.FP16, 0.999), (Precision.INT8, 0.98)])
def test_encode_regions_matches_stored_features(demo_image_directory, demo_images, precision, min_cosine):
    """transformers' SigLIP computed the demo's features."""
    expected = demo_images["coffee"]
    image = read_image(demo_image_directory / "coffee.png").pixels
    (features,) = RegionEncoder("cpu", precision=precision).encode_regions([image], [expected.get_normalized_boxes()])
    assert np.vecdot(normalize_vectors(features), normalize_vectors(expected.features)).min() > min_cosine
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), np.linalg.norm(expected.features, axis=1), rtol=0.05)


@pytest.mark.slow
def test_box_feature_is_independent_of_other_boxes_and_images(demo_image_directory):
    cat, coffee = (read_image(demo_image_directory / name).pixels for name in ("cat.png", "coffee.png"))
    boxes = np.sort(np.random.default_rng(0).random((40, 2, 2), np.float32), axis=1).reshape(-1, 4)
    empty_box = [1, 1, 1, 1]
    encoder = RegionEncoder("cpu")
    (expected,) = encoder.encode_regions([cat], [boxes[-1:]])
    coffee_features, cat_features = encoder.encode_regions(
        [coffee, cat], [np.float32([WHOLE_IMAGE_BOX, empty_box]), boxes]
    )
    np.testing.assert_array_equal(cat_features[-1:], expected, strict=True)
    assert coffee_features.shape == (2, 768)
    assert np.isfinite(coffee_features).all()


def test_compute_patch_coverage_returns_row_major_fractions():
    coverage = compute_patch_coverage(np.array([[0.25, 0, 1, 0.5]]), grid_size=2)
    np.testing.assert_allclose(coverage, [[0.5, 1, 0, 0]])
