"""Object detection with DETR."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from compro_cli.extraction.config import DETECTOR, GraphFile, GraphTensor
from compro_cli.extraction.graph_cache import ExportedModel, VisionModel, compute_outputs
from compro_cli.extraction.pixels import stack_pixels
from compro_cli.features.boxes import compute_box_iou, convert_to_corners, suppress_overlapping_boxes
from compro_cli.formats.manifests import Precision


@dataclass(frozen=True, slots=True)
class Detections:
    """The objects in one image, in descending order of confidence."""

    boxes: np.ndarray  # (object_count, 4), normalized xyxy.
    labels: list[str]


class Detector:
    """Several threads may use it concurrently."""

    def __init__(self, device_name: str, thread_count: int | None = None, precision: Precision | None = None) -> None:
        model = ExportedModel.load(VisionModel.DETR, device_name, precision)
        self.device = model.device
        self._session = model.create_session(GraphFile.IMAGE, thread_count)
        self._labels = json.loads((model.directory / GraphFile.LABELS).read_bytes())

    def detect_objects(self, images: Sequence[Image.Image]) -> list[Detections]:
        outputs = compute_outputs(self._session, {GraphTensor.PIXELS: stack_pixels(images, DETECTOR.input_side)})
        probabilities = outputs[GraphTensor.CLASS_PROBABILITIES][..., :-1]
        return list(map(self._select_detections, probabilities, probabilities.max(axis=-1), outputs[GraphTensor.BOXES]))

    def _select_detections(self, probabilities: np.ndarray, confidences: np.ndarray, boxes: np.ndarray) -> Detections:
        """Apply the confidence threshold and per-class non-maximum suppression to one image's queries."""
        top_queries = np.argsort(-confidences)[: DETECTOR.max_detections]
        queries = top_queries[confidences[top_queries] >= DETECTOR.min_confidence]
        class_ids = probabilities[queries].argmax(axis=1)
        corners = convert_to_corners(boxes[queries], "cxcywh").clip(0, 1)
        is_same_class = class_ids[:, None] == class_ids
        is_overlapping = is_same_class & (compute_box_iou(corners, corners) > DETECTOR.nms_iou_threshold)
        selected = suppress_overlapping_boxes(range(len(queries)), is_overlapping, DETECTOR.max_detections)
        return Detections(corners[selected], [self._labels[str(class_id)] for class_id in class_ids[selected]])
