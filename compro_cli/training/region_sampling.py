"""Samples the regions that a training request shows, to imitate the features that users' images have."""

from random import Random

from compro_cli.features.boxes import compute_box_iou
from compro_cli.features.image_features import ImageFeatures
from compro_cli.signals.region_names import WHOLE_IMAGE_LABEL
from compro_cli.training.config import TrainingConfig

_MIN_DETECTION_IOU = 0.6
_MIN_OTHER_REGION_COUNT = 2
# Of the rows that show all annotated boxes. They then resemble the features of a detector with many regions.
_DROP_WHOLE_IMAGE_PROBABILITY = 0.4


def find_whole_image_index(image: ImageFeatures) -> int | None:
    """Return the index of the whole-image region, which `compro extract` stores and other detectors lack."""
    return 0 if image.labels and image.labels[0] == WHOLE_IMAGE_LABEL else None


def replace_with_detections(region_sets: list[list[int]], image: ImageFeatures) -> list[list[int]]:
    """Replace each annotated region with the detection that matches it, if any, as `mention` would select that one."""
    annotated_indices = image.get_requested_indices()
    excluded_indices = annotated_indices | {find_whole_image_index(image)}
    detected_indices = [index for index in range(len(image.features)) if index not in excluded_indices]
    if image.boxes is None or not (region_sets and annotated_indices and detected_indices):
        return region_sets
    ious = compute_box_iou(image.boxes, image.boxes[detected_indices])
    replacements = {
        index: detected_indices[ious[index].argmax()]
        for index in annotated_indices.intersection(set().union(*region_sets))
        if ious[index].max() > _MIN_DETECTION_IOU
    }
    return [list(dict.fromkeys(replacements.get(index, index) for index in indices)) for indices in region_sets]


def sample_other_regions(
    image: ImageFeatures, region_sets: list[list[int]], config: TrainingConfig, rng: Random
) -> list[int]:
    """Return the regions of `image` that the request shows beside `region_sets`."""
    indices = list(range(len(image.features)))
    hides_boxes = rng.random() < config.hide_boxes_probability
    if hides_boxes:
        indices = sorted(set(indices) - image.get_requested_indices()) or indices
    whole_image_index = find_whole_image_index(image)
    max_count = None
    if whole_image_index is not None:
        if hides_boxes and rng.random() < config.drop_detections_probability:
            indices = [whole_image_index]
        elif not hides_boxes and config.drop_detections_probability and rng.random() < _DROP_WHOLE_IMAGE_PROBABILITY:
            indices = [index for index in indices if index != whole_image_index] or indices
        if config.max_region_count:
            max_count = max(_MIN_OTHER_REGION_COUNT, config.max_region_count - sum(map(len, region_sets)))
    used_indices = set().union(*region_sets)
    return [index for index in indices if index not in used_indices][:max_count]
