"""Aligns the noun phrases of captions with boxes, in the manner of COCO Entities.

A phrase that names an annotated class takes annotated boxes. Any other phrase takes the open-vocabulary detector's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from compro_cli.datasets.annotations import ImageAnnotations
from compro_cli.extraction.images import DecodedImage
from compro_cli.extraction.locator import NameLocator, select_boxes
from compro_cli.features.boxes import compute_box_iou
from compro_cli.signals.regions import MAX_SETS
from compro_cli.text.label_spans import find_label_spans
from compro_cli.text.object_phrases import ObjectPhrase, find_object_phrases
from compro_cli.text.synonyms import find_labels_for_name

_MIN_SCORE = 0.04  # Below the threshold for `mention`, because a caption is evidence that the object is present.
_MIN_ANNOTATION_IOU = 0.5  # An annotation has the best score of the predicted boxes that overlap it by more.
_UNMATCHED_LOGIT = -8  # For an annotation that no predicted box overlaps.
_PIXEL_DECIMAL_COUNT = 1


class AlignedPhrase(NamedTuple):
    span: tuple[int, int]
    label: str
    boxes: list[list[float]]  # xyxy in pixels.


class CaptionAligner:
    """Several threads may use it concurrently, each with one image."""

    def __init__(self, device_name: str) -> None:
        self._locator = NameLocator(device_name, thread_count=1)

    def align_captions(
        self, image: DecodedImage, captions: Sequence[str], annotations: ImageAnnotations
    ) -> list[list[AlignedPhrase]]:
        """Return, for each of the NFC `captions`, its phrases that have a box."""
        phrases_per_caption = list(map(find_object_phrases, captions))
        names = list(dict.fromkeys(phrase.name for phrases in phrases_per_caption for phrase in phrases))
        if not names:
            return [[] for _ in captions]
        predicted_boxes, scores = self._locator.score_boxes(image.pixels, names)
        selector = _BoxSelector(image.size, annotations, predicted_boxes, dict(zip(names, scores, strict=True)))
        return list(map(selector.align_phrases, phrases_per_caption))


class _BoxSelector:
    """Chooses among the annotated and the predicted boxes of one image. It holds both in normalized xyxy."""

    def __init__(
        self,
        image_size: tuple[int, int],
        annotations: ImageAnnotations,
        predicted_boxes: np.ndarray,
        scores_by_name: dict[str, np.ndarray],
    ) -> None:
        self._image_size = image_size
        self._annotations = annotations
        self._annotated_boxes = np.reshape(annotations.boxes, (-1, 4)) / np.tile(annotations.size or image_size, 2)
        self._predicted_boxes = predicted_boxes
        self._scores_by_name = scores_by_name
        # (annotation_count, prediction_count)
        self._is_overlapping = compute_box_iou(self._annotated_boxes, predicted_boxes) > _MIN_ANNOTATION_IOU

    def align_phrases(self, phrases: list[ObjectPhrase]) -> list[AlignedPhrase]:
        """Return those of one caption's `phrases` that have a box."""
        aligned_phrases = []
        used_indices: set[int] = set()
        for phrase in phrases:
            indices = self._select_annotations(phrase, used_indices)
            used_indices.update(indices)
            boxes = self._annotated_boxes[indices]
            if not indices:
                scores = self._scores_by_name[phrase.name]
                boxes = select_boxes(self._predicted_boxes, scores, phrase.is_plural, _MIN_SCORE)
            pixel_boxes = (boxes.clip(0, 1) * np.tile(self._image_size, 2)).round(_PIXEL_DECIMAL_COUNT)
            pixel_boxes = pixel_boxes[(pixel_boxes[:, 2:] > pixel_boxes[:, :2]).all(axis=1)]
            if len(pixel_boxes):
                aligned_phrases.append(AlignedPhrase((phrase.start, phrase.end), phrase.head, pixel_boxes.tolist()))
        return aligned_phrases[:MAX_SETS]

    def _select_annotations(self, phrase: ObjectPhrase, used_indices: set[int]) -> list[int]:
        """Return the annotations of the class that `phrase` names, preferring those that no earlier phrase used."""
        class_names = self._annotations.class_names
        # A hypernym such as "food" names no class, and may cover more than the annotated objects.
        candidates = [
            index
            for index in find_labels_for_name(phrase.name, class_names)
            if find_label_spans(phrase.name, class_names[index])
        ]
        candidates = [index for index in candidates if index not in used_indices] or candidates
        if not candidates:
            return []
        # The score tells a woman from a man, and the area prefers a prominent instance.
        logits = np.where(self._is_overlapping, logit(self._scores_by_name[phrase.name]), _UNMATCHED_LOGIT).max(axis=1)
        priorities = logits + np.log(self._annotations.compute_areas())
        candidates.sort(key=lambda index: -priorities[index])
        return self._annotations.select_instances(candidates) if phrase.is_plural else candidates[:1]
