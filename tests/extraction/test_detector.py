import numpy as np
import pytest

from compro_cli.extraction.detector import Detector
from compro_cli.extraction.images import read_image
from compro_cli.features.boxes import compute_box_iou
from compro_cli.formats.manifests import Precision


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "min_iou"), [(Precision.FP16, 0.95), (Precision.INT8, 0.85)])
def test_detect_objects_matches_stored_detections(demo_image_directory, demo_images, precision, min_iou):
    """transformers' DETR detected the demo's regions."""
    expected = demo_images["coffee"]
    image = read_image(demo_image_directory / "coffee.png").pixels
    (detections,) = Detector("cpu", precision=precision).detect_objects([image])
    assert sorted(detections.labels) == sorted(expected.labels[1 : len(detections.labels) + 1])
    assert len(detections.labels) == len(expected.labels) - len(expected.get_requested_indices()) - 1
    assert compute_box_iou(detections.boxes, expected.get_normalized_boxes()).max(axis=1).min() > min_iou


@pytest.mark.slow
def test_detect_objects_is_independent_of_batch(demo_image_directory):
    images = [read_image(demo_image_directory / name).pixels for name in ("cat.png", "coffee.png")]
    detector = Detector("cpu")
    (expected,) = detector.detect_objects(images[1:])
    _, detections = detector.detect_objects(images)
    np.testing.assert_allclose(detections.boxes, expected.boxes, atol=1e-6)
