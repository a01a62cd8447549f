"""Bounding boxes: parsing them from a control table into xyxy format, and measuring their overlap."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from compro_cli.errors import RowError
from compro_cli.tables.cells import Row, parse_list_cell
from compro_cli.tables.messages import format_value

_MAX_COORDINATE = 1e9
_COORDINATE_NAMES = {
    "xyxy": "[x1, y1, x2, y2]",
    "xywh": "[x, y, width, height]",
    "cxcywh": "[center x, center y, width, height]",
}


@dataclass(frozen=True, slots=True)
class BoxSets:
    sets: list[np.ndarray]  # Each has shape (box_count, 4).
    image_size: np.ndarray | None  # The (width, height) that the boxes refer to, or None for the image's own size.

    def rescale_boxes(self, target_size: np.ndarray | None) -> list[np.ndarray]:
        """Return the sets in the pixels of an image of `target_size`, or unscaled if either size is None."""
        if self.image_size is None:
            return self.sets
        if target_size is None:
            if self.image_size.max() <= 1:
                raise RowError("boxes are normalized, but the features store no size for this image; expected pixels")
            return self.sets
        return [boxes * np.tile(target_size / self.image_size, 2) for boxes in self.sets]


def parse_box_sets(row: Row, box_format: str = "xyxy") -> BoxSets:
    """Parse the `boxes` and `image_size` cells of `row`, and convert the boxes from `box_format` to xyxy."""
    box_sets = [_parse_box_set(value, box_format) for value in list_box_set_values(row)]
    image_size = _parse_image_size(row)
    is_size_in_pixels = image_size is None or image_size.max() > 1
    if box_sets and is_size_in_pixels and max(boxes.max() for boxes in box_sets) <= 1:
        raise RowError("boxes appear to be normalized to [0, 1]; use pixels, or set image_size to [1, 1]")
    return BoxSets([convert_to_corners(boxes, box_format) for boxes in box_sets], image_size)


def list_box_set_values(row: Row) -> list[Any]:
    """Return the unvalidated value of each set in the `boxes` cell of `row`."""
    values = parse_list_cell(row, "boxes")
    return [values] if values and not isinstance(values[0], list) else values  # A flat list is a single box.


def _parse_box_set(value: Any, box_format: str) -> np.ndarray:
    """Return the boxes of one set, still in `box_format`."""
    boxes = np.atleast_2d(_parse_coordinates(value, "boxes"))
    if boxes.shape[1:] != (4,):
        raise RowError(
            f"boxes has the set {format_value(value)}; expected one or more boxes, each {_COORDINATE_NAMES[box_format]}"
        )
    corners = convert_to_corners(boxes, box_format)
    is_empty = (corners[:, 2:] <= corners[:, :2]).any(axis=1)
    if is_empty.any():
        expected = "a positive width and height"
        if box_format == "xyxy":
            expected = "x2 > x1 and y2 > y1; they are not width and height unless --box-format is xywh"
        raise RowError(f"boxes has the box {format_box(boxes[is_empty.argmax()])}; expected {expected}")
    return boxes


def convert_to_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """Convert `boxes`, with shape (box_count, 4), from `box_format` to xyxy."""
    if box_format == "xyxy":
        return boxes
    sizes = boxes[:, 2:]
    top_left = boxes[:, :2] if box_format == "xywh" else boxes[:, :2] - sizes / 2
    return np.hstack([top_left, top_left + sizes])


def format_box(box: np.ndarray) -> str:
    return f"[{', '.join(f'{coordinate:g}' for coordinate in box)}]"


def _parse_image_size(row: Row) -> np.ndarray | None:
    values = parse_list_cell(row, "image_size")
    if not values:
        return None
    image_size = _parse_coordinates(values, "image_size")
    if image_size.shape != (2,) or image_size.min() <= 0:
        raise RowError(f"image_size is {format_value(values)}; expected a positive [width, height]")
    return image_size


def _parse_coordinates(value: Any, column: str) -> np.ndarray:
    with suppress(TypeError, ValueError, OverflowError):
        coordinates = np.array(value, np.float64)
        if (abs(coordinates) < _MAX_COORDINATE).all():
            return coordinates.astype(np.float32)
    raise RowError(f"{column} has the value {format_value(value)}; expected a rectangular array of pixel coordinates")


def compute_box_iou(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return the pairwise intersection over union, with shape (len(boxes), len(other_boxes))."""
    # Areas overflow float16.
    first = boxes.astype(np.float32)[:, None]
    second = other_boxes.astype(np.float32)[None]
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    intersection = (bottom_right - top_left).clip(0).prod(-1)
    union = _compute_areas(first) + _compute_areas(second) - intersection
    return intersection / np.maximum(union, 1e-12)


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def suppress_overlapping_boxes(candidates: Iterable[int], is_overlapping: np.ndarray, max_count: int) -> list[int]:
    """Run greedy non-maximum suppression, and return at most `max_count` of `candidates`, which are best first.

    `is_overlapping` has shape (box_count, box_count), and is true where two boxes show the same object.
    """
    selected: list[int] = []
    for index in candidates:
        if len(selected) == max_count:
            break
        if not is_overlapping[index, selected].any():
            selected.append(index)
    return selected
