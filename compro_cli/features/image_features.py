"""The region features of one image, and their validation on loading from any source."""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from compro_cli.errors import RowError
from compro_cli.storage.files import read_lines

MAX_REGIONS = 1000
MAX_FEATURE_DIM = 8192
EMPTY_LABEL = ""  # The label of a region that has no name.

# `safetensors.numpy.load` does not return metadata, so `to_bytes` stores the strings in this uint8 tensor.
_STRINGS_TENSOR = "strings"


class ArrayName(StrEnum):
    FEATURES = "features"
    BOXES = "boxes"
    SIZE = "size"
    LABELS = "labels"
    ORIGINS = "origins"
    CLASS_SCORES = "class scores"
    CLASS_IDS = "class ids"


class RegionOrigin(StrEnum):
    """The source of a region. Feature files store these values."""

    DETECTED = "detected"  # The whole image, or an object of the detector. It depends on no control table.
    BOX = "box"  # A box of a control table. Its label is its `mention` name, or empty.
    LOCATED = "located"  # Found by the open-vocabulary detector. Its label is the name, in NFC and casefolded.


# Each value is a numpy array, a lazily read HDF5 dataset, or None if the source does not store it.
ImageArrays = dict[ArrayName, Any]


@dataclass(frozen=True, slots=True)
class ImageFeatures:
    image_id: str
    features: np.ndarray  # (region_count, feature_dim), float32
    boxes: np.ndarray | None = None  # (region_count, 4): xyxy in pixels
    size: np.ndarray | None = None  # (2,): width, height
    labels: list[str] | None = None
    origins: list[RegionOrigin] | None = None

    @classmethod
    def from_arrays(cls, image_id: str, arrays: ImageArrays, class_names: list[str] | None) -> Self:
        """Read and validate `arrays`. If they have no labels, `class_names` converts class scores or ids to labels.

        Each shape is checked before the array is read, so an oversized dataset is never loaded.
        """
        shape: tuple[int, ...] = getattr(arrays.get(ArrayName.FEATURES), "shape", None) or ()
        if len(shape) != 2 or 0 in shape:
            raise RowError(
                f"image {image_id} has no regions: its features have shape {shape}; "
                "expected (region_count, feature_dim)"
            )
        region_count, feature_dim = shape
        if region_count > MAX_REGIONS or feature_dim > MAX_FEATURE_DIM:
            raise RowError(
                f"image {image_id} has features of shape {shape}; the maximum is ({MAX_REGIONS}, {MAX_FEATURE_DIM})"
            )
        try:
            return cls(
                image_id,
                features=_read_float_array(arrays, ArrayName.FEATURES, shape),
                boxes=_read_optional_float_array(arrays, ArrayName.BOXES, (region_count, 4)),
                size=_read_optional_float_array(arrays, ArrayName.SIZE, (2,)),
                labels=_read_labels(arrays, region_count, class_names),
                origins=_read_origins(arrays, region_count),
            )
        except RowError as error:
            raise RowError(f"image {image_id} has {error}") from error

    def get_origin(self, index: int) -> RegionOrigin:
        """Return the origin of region `index`. If no origins are stored, an empty label identifies a table's box."""
        if self.origins is not None:
            return self.origins[index]
        return RegionOrigin.BOX if self.labels and self.labels[index] == EMPTY_LABEL else RegionOrigin.DETECTED

    def get_requested_indices(self) -> frozenset[int]:
        """Return the regions that were stored for a control table's boxes or names, rather than detected."""
        return frozenset(
            index for index in range(len(self.features)) if self.get_origin(index) is not RegionOrigin.DETECTED
        )

    def validate_feature_dim(self, expected_dim: int) -> None:
        feature_dim = self.features.shape[1]
        if feature_dim != expected_dim:
            raise RowError(
                f"image {self.image_id} has features of dimension {feature_dim}; the model expects {expected_dim}"
            )

    def get_normalized_boxes(self, fallback_size: tuple[int, int] | None = None) -> np.ndarray:
        """Return the boxes divided by the image size, with shape (region_count, 4).

        If no size is stored, `fallback_size` is used, or else the maximum coordinates of the boxes.
        """
        if self.boxes is None:
            # Training represents an unknown box as a point at the center.
            return np.full((len(self.features), 4), 0.5, np.float32)
        size = (fallback_size or self.boxes[:, 2:].max(axis=0)) if self.size is None else self.size
        return (self.boxes / np.tile(np.maximum(size, 1), 2)).astype(np.float32)

    def get_arrays(self) -> dict[ArrayName, np.ndarray]:
        """Return those of the features, boxes and size that are not None."""
        arrays = {ArrayName.FEATURES: self.features, ArrayName.BOXES: self.boxes, ArrayName.SIZE: self.size}
        return {name: array for name, array in arrays.items() if array is not None}

    def to_bytes(self) -> bytes:
        """Serialize the image as a journal payload, in safetensors format."""
        # safetensors ignores strides, so it would write a transposed or sliced array incorrectly.
        tensors = {name.value: np.ascontiguousarray(array) for name, array in self.get_arrays().items()}
        strings = json.dumps([self.image_id, self.labels, self.origins])
        tensors[_STRINGS_TENSOR] = np.frombuffer(strings.encode(), np.uint8)
        return safetensors.numpy.save(tensors)

    @classmethod
    def from_bytes(cls, payload: bytes) -> Self:
        tensors = safetensors.numpy.load(payload)
        image_id, labels, origins = json.loads(tensors[_STRINGS_TENSOR].tobytes())
        return cls(
            image_id,
            features=tensors[ArrayName.FEATURES],
            boxes=tensors.get(ArrayName.BOXES),
            size=tensors.get(ArrayName.SIZE),
            labels=labels,
            origins=origins and list(map(RegionOrigin, origins)),
        )


def read_classes(path: Path | None) -> list[str] | None:
    """Return the class names in `path`, one per line, without a leading background class.

    If a line has comma-separated synonyms, as in Visual Genome's list, the first is used.
    """
    if path is None:
        return None
    class_names = [line.split(",")[0].strip() for line in read_lines(path)]
    has_background = class_names and class_names[0].strip("_").lower() == "background"
    return class_names[1:] if has_background else class_names


def decode_text(value: Any) -> str:
    """Convert `value` to a string. h5py returns stored text as either bytes or str."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


# `from_arrays` prefixes the message of each RowError below with "image <id> has".


def _read_labels(arrays: ImageArrays, region_count: int, class_names: list[str] | None) -> list[str] | None:
    if arrays.get(ArrayName.LABELS) is not None:
        return [decode_text(label) for label in _read_array(arrays, ArrayName.LABELS, (region_count,))]
    if not class_names:
        return None
    class_ids = _read_class_ids(arrays, region_count, len(class_names))
    return None if class_ids is None else [class_names[class_id] for class_id in class_ids]


def _read_origins(arrays: ImageArrays, region_count: int) -> list[RegionOrigin] | None:
    if arrays.get(ArrayName.ORIGINS) is None:
        return None
    values = _read_array(arrays, ArrayName.ORIGINS, (region_count,))
    try:
        return [RegionOrigin(decode_text(value)) for value in values]
    except ValueError as error:
        raise RowError(f"invalid origins: {error}; expected {', '.join(RegionOrigin)}") from error


def _read_class_ids(arrays: ImageArrays, region_count: int, class_count: int) -> np.ndarray | None:
    if arrays.get(ArrayName.CLASS_SCORES) is not None:
        # Column 0 is the background.
        column_count = arrays[ArrayName.CLASS_SCORES].shape[-1]
        if column_count != class_count + 1:
            raise RowError(
                f"scores for {column_count - 1} classes and the background, but --classes lists {class_count}"
            )
        return _read_float_array(arrays, ArrayName.CLASS_SCORES, (region_count, column_count))[:, 1:].argmax(axis=1)
    if arrays.get(ArrayName.CLASS_IDS) is not None:
        class_ids = _read_float_array(arrays, ArrayName.CLASS_IDS, (region_count,)).astype(int)
        if class_ids.min() < 0 or class_ids.max() >= class_count:
            raise RowError(f"class ids from {class_ids.min()} to {class_ids.max()}, but --classes lists {class_count}")
        return class_ids
    return None


def _read_optional_float_array(arrays: ImageArrays, name: ArrayName, shape: tuple[int, ...]) -> np.ndarray | None:
    return None if arrays.get(name) is None else _read_float_array(arrays, name, shape)


def _read_float_array(arrays: ImageArrays, name: ArrayName, expected_shape: tuple[int, ...]) -> np.ndarray:
    array = _read_array(arrays, name, expected_shape)
    if array.dtype.kind in "fiu":
        array = array.astype(np.float32, copy=False)
        if np.isfinite(array).all():
            return array
    raise RowError(f"{name} with values that are not finite numbers; extract this image again")


def _read_array(arrays: ImageArrays, name: ArrayName, expected_shape: tuple[int, ...]) -> np.ndarray:
    actual_shape = getattr(arrays[name], "shape", None)
    if actual_shape != expected_shape:
        raise RowError(f"{name} of shape {actual_shape}; expected {expected_shape}")
    try:
        return arrays[name][()]
    except OSError as error:
        raise RowError(f"corrupt {name}: {error}") from error
