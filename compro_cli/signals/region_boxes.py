"""Matches a row's boxes to the stored regions of its image."""

import numpy as np

from compro_cli.errors import RowError
from compro_cli.features.boxes import compute_box_iou, format_box, parse_box_sets
from compro_cli.features.image_features import MAX_REGIONS, ImageFeatures, RegionOrigin
from compro_cli.signals.region_options import RegionOptions
from compro_cli.tables.cells import Row

_MIN_OWN_BOX_IOU = 0.99  # Below 1, because extraction rescales the boxes that it stores.


def match_boxes(row: Row, image: ImageFeatures, options: RegionOptions) -> tuple[list[list[int]], float]:
    """Return the region with the highest IoU for each box of `row`, grouped by set, and the lowest of those IoUs."""
    if image.boxes is None:
        raise RowError(f"image_id {image.image_id!r} has no stored boxes to match; give regions instead")
    box_sets = parse_box_sets(row, options.box_format).rescale_boxes(image.size)
    boxes = np.vstack(box_sets)
    if len(boxes) > MAX_REGIONS:
        raise RowError(f"boxes has {len(boxes)} boxes in total; the limit is {MAX_REGIONS}")
    ious = compute_box_iou(boxes, image.boxes) * _build_candidate_mask(boxes, image.boxes, image)
    best_ious = ious.max(axis=1)
    min_iou = float(best_ious.min())
    # The comparison is in float32, in which an IoU of 3/10 is not below 0.3.
    if min_iou == 0 or best_ious.min() < np.float32(options.min_box_iou):
        raise RowError(_describe_unmatched_box(boxes[best_ious.argmin()], min_iou, image, options))
    set_starts = np.cumsum([len(box_set) for box_set in box_sets])[:-1]
    return [indices.tolist() for indices in np.split(ious.argmax(axis=1), set_starts)], min_iou


def _build_candidate_mask(boxes: np.ndarray, stored_boxes: np.ndarray, image: ImageFeatures) -> np.ndarray:
    """Return a (box_count, region_count) mask of the detections and each box's own region, but no other row's."""
    origins = [image.get_origin(index) for index in range(len(stored_boxes))]
    is_detected = np.array([origin is RegionOrigin.DETECTED for origin in origins])
    is_table_box = np.array([origin is RegionOrigin.BOX for origin in origins])
    # Extraction clips a box to the image before it stores it.
    clipped_boxes = boxes if image.size is None else boxes.clip(0, np.tile(image.size, 2))
    return is_detected | (is_table_box & (compute_box_iou(clipped_boxes, stored_boxes) >= _MIN_OWN_BOX_IOU))


def _describe_unmatched_box(box: np.ndarray, iou: float, image: ImageFeatures, options: RegionOptions) -> str:
    subject = f"the box with corners {format_box(box)}"
    remedy = f"check image_size and --box-format, which is {options.box_format}"
    if image.size is not None and (box[2:] > image.size).any():
        remedy = f"it extends beyond the image, whose size is {format_box(image.size)}, so {remedy}"
    elif iou > 0:
        remedy = f"{remedy}, or store the box with `compro extract --boxes`"
    if iou == 0:
        return f"{subject} overlaps no region of image_id {image.image_id!r}; {remedy}"
    return (
        f"{subject} matches no region of image_id {image.image_id!r}: its highest IoU is {iou:.2g}, and --min-box-iou "
        f"is {options.min_box_iou:g}; {remedy}"
    )
