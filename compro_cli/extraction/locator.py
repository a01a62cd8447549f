"""Open-vocabulary detection with OWL-ViT, for names that match no label of the detector."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from compro_cli.extraction.config import LOCATOR, GraphFile, GraphTensor
from compro_cli.extraction.graph_cache import ExportedModel, VisionModel, compute_outputs
from compro_cli.features.boxes import compute_box_iou, convert_to_corners, suppress_overlapping_boxes
from compro_cli.features.statistics import normalize_vectors
from compro_cli.formats.manifests import Precision
from compro_cli.text.tagging import tag_tokens

_MAX_CACHED_QUERIES = 16384
_PLURAL_NOUN_TAG = "NN2"


class NameLocator:
    """Runs each image and each name in a batch of its own, so that not even the rounding depends on other names.

    Several threads may use it concurrently.
    """

    def __init__(self, device_name: str, thread_count: int | None = None, precision: Precision | None = None) -> None:
        model = ExportedModel.load(VisionModel.OWLVIT, device_name, precision)
        self._image_session = model.create_session(GraphFile.IMAGE, thread_count)
        self._text_session = model.create_session(GraphFile.TEXT, thread_count)
        self._tokenizer = model.load_tokenizer(LOCATOR.token_count)
        self._embed_name = lru_cache(maxsize=_MAX_CACHED_QUERIES)(self._compute_query_embedding)

    def locate_names(self, image: Image.Image, names: Sequence[str]) -> list[np.ndarray]:
        """Return the boxes of each of `names`, with shape (box_count, 4) in normalized xyxy. There may be none."""
        boxes, scores = self.score_boxes(image, names)
        return [
            select_boxes(boxes, name_scores, is_plural_name(name))
            for name, name_scores in zip(names, scores, strict=True)
        ]

    def score_boxes(self, image: Image.Image, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the predicted boxes (patch_count, 4) of `image`, and their scores (len(names), patch_count)."""
        outputs = compute_outputs(self._image_session, {GraphTensor.PIXELS: np.asarray(image)[None]})
        class_embeds = normalize_vectors(outputs[GraphTensor.CLASS_EMBEDS][0])
        cosines = np.stack([np.vecdot(class_embeds, self._embed_name(name)) for name in names])
        logits = (cosines + outputs[GraphTensor.LOGIT_SHIFTS].ravel()) * outputs[GraphTensor.LOGIT_SCALES].ravel()
        boxes = convert_to_corners(outputs[GraphTensor.BOXES][0], "cxcywh").clip(0, 1)
        return boxes, np.exp(-np.logaddexp(0, -logits))  # The sigmoid, without overflow.

    def _compute_query_embedding(self, name: str) -> np.ndarray:
        encoding = self._tokenizer.encode(LOCATOR.query_template.format(name))
        outputs = compute_outputs(self._text_session, {GraphTensor.TOKEN_IDS: np.array([encoding.ids], np.int64)})
        end_token_index = sum(encoding.attention_mask) - 1
        return normalize_vectors(outputs[GraphTensor.TEXT_EMBEDS][0, end_token_index])


def is_plural_name(name: str) -> bool:
    return tag_tokens(f"the {name}")[-1][1] == _PLURAL_NOUN_TAG


def select_boxes(
    boxes: np.ndarray, scores: np.ndarray, is_plural: bool, min_score: float = LOCATOR.min_score
) -> np.ndarray:
    """Return the best of `boxes` if its score reaches `min_score`, followed by other instances if `is_plural`."""
    threshold = max(min_score, LOCATOR.min_relative_score * scores.max())
    order = np.argsort(-scores, kind="stable")
    candidates = boxes[order[scores[order] >= threshold]]
    is_overlapping = compute_box_iou(candidates, candidates) >= LOCATOR.nms_iou_threshold
    max_count = LOCATOR.max_plural_boxes if is_plural else 1
    return candidates[suppress_overlapping_boxes(range(len(candidates)), is_overlapping, max_count)]
