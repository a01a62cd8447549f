"""Region features from SigLIP: one forward pass per image, then attention pooling for each box."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from compro_cli.extraction.config import ENCODER, WHOLE_IMAGE_BOX, GraphFile, GraphTensor
from compro_cli.extraction.graph_cache import ExportedModel, VisionModel, compute_outputs
from compro_cli.extraction.pixels import stack_pixels
from compro_cli.formats.manifests import Precision

_MIN_BOX_SIDE = 0.01  # In patches. A box that covered no patch would have no finite attention logit.
# Rounding depends on a run's shape. With a constant one, a box's feature is independent of the number of other boxes.
_BOXES_PER_RUN = 16


class RegionEncoder:
    """Several threads may use it concurrently."""

    def __init__(self, device_name: str, thread_count: int | None = None, precision: Precision | None = None) -> None:
        model = ExportedModel.load(VisionModel.SIGLIP_IMAGE, device_name, precision)
        self._device = model.device
        self._image_session = model.create_session(GraphFile.IMAGE, thread_count)
        self._pooling_session = model.create_session(GraphFile.POOLING, thread_count)

    def encode_regions(self, images: Sequence[Image.Image], boxes_per_image: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return an array of shape (box_count, feature_dim) for each of `images`.

        Each array of `boxes_per_image` has shape (box_count, 4), in normalized xyxy.
        """
        patches = self._image_session.run_graph(
            {GraphTensor.PIXELS: stack_pixels(images, ENCODER.input_side)},
            dict.fromkeys(self._image_session.output_names, self._device),
        )
        feature_chunks = []
        for boxes in _split_boxes(boxes_per_image):
            coverage = compute_patch_coverage(boxes.reshape(-1, 4), ENCODER.grid_size)
            inputs = patches | {GraphTensor.PATCH_COVERAGE: coverage.reshape(len(images), _BOXES_PER_RUN, -1)}
            feature_chunks.append(compute_outputs(self._pooling_session, inputs)[GraphTensor.FEATURES])
        padded_features = np.concatenate(feature_chunks, axis=1)
        return [features[: len(boxes)].copy() for features, boxes in zip(padded_features, boxes_per_image, strict=True)]


def _split_boxes(boxes_per_image: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Pad the boxes, and split them into arrays of shape (image_count, _BOXES_PER_RUN, 4)."""
    run_count = math.ceil(max(map(len, boxes_per_image)) / _BOXES_PER_RUN)
    padded_boxes = np.full((len(boxes_per_image), run_count * _BOXES_PER_RUN, 4), WHOLE_IMAGE_BOX, np.float32)
    for row, boxes in zip(padded_boxes, boxes_per_image, strict=True):
        row[: len(boxes)] = boxes
    return np.split(padded_boxes, run_count, axis=1)


def compute_patch_coverage(boxes: np.ndarray, grid_size: int) -> np.ndarray:
    """Return the fraction of each patch that lies inside each of `boxes`, with shape (box_count, grid_size ** 2)."""
    # (box_count, 2, 1): x and y, in patches.
    starts = np.minimum(boxes[:, :2, None] * grid_size, grid_size - _MIN_BOX_SIDE)
    ends = np.maximum(boxes[:, 2:, None] * grid_size, starts + _MIN_BOX_SIDE)
    patch_starts = np.arange(grid_size)
    # (box_count, 2, grid_size)
    overlaps = (np.minimum(ends, patch_starts + 1) - np.maximum(starts, patch_starts)).clip(0)
    x_overlaps, y_overlaps = overlaps.transpose(1, 0, 2)
    return (y_overlaps[:, :, None] * x_overlaps[:, None, :]).reshape(len(boxes), -1).astype(np.float32)
