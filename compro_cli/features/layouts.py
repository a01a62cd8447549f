"""The layouts in which compro and other projects store region features in HDF5."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np

from compro_cli.errors import ComproError
from compro_cli.features.hdf5 import DATASET_SUFFIXES, ENCODED_ID_PREFIX
from compro_cli.features.image_features import ArrayName, ImageArrays
from compro_cli.storage.files import read_lines

_CLASS_SCORES_SUFFIX = "_cls_prob"  # Show, Control and Tell stores class scores instead of labels.
_DLCT_SIZE_SHAPE = (1, 2)  # One row of height and width.

_GROUP_DATASETS = {ArrayName.FEATURES: "features", ArrayName.BOXES: "boxes", ArrayName.CLASS_IDS: "obj_id"}
_GROUP_SIZE_DATASETS = ("img_w", "img_h")

# A dataset that is named only by its image id is identified by its column count. Any other count is features.
_ARRAY_NAME_BY_COLUMN_COUNT = {4: ArrayName.BOXES, 5: ArrayName.BOXES, 6: ArrayName.BOXES, 1601: ArrayName.CLASS_SCORES}

_DENSE_FEATURES = "image_features"
_DENSE_BOXES = "image_bb"
_DENSE_NORMALIZED_BOXES = "spatial_features"
_DENSE_ROW_RANGES = "pos_boxes"


class Layout(ABC):
    # The array that a file provides. VLP stores features, boxes and class scores in separate files.
    primary_array = ArrayName.FEATURES

    @abstractmethod
    def get_arrays(self, file: h5py.File, image_id: str) -> ImageArrays:
        """Return the arrays of `image_id` in `file`, without reading the features."""


class _SuffixLayout(Layout):
    """The datasets `<id>_features`, `<id>_boxes` and so on, as in compro and in Show, Control and Tell."""

    def __init__(self, encoded_ids: Iterable[str] = ()) -> None:
        self._encoded_ids = {_decode_image_id(encoded_id): encoded_id for encoded_id in encoded_ids}

    def get_arrays(self, file: h5py.File, image_id: str) -> ImageArrays:
        stored_id = self._encoded_ids.get(image_id, image_id)
        arrays = {name: _get_dataset(file, stored_id + suffix) for name, suffix in DATASET_SUFFIXES.items()}
        if arrays[ArrayName.LABELS] is None:
            arrays[ArrayName.CLASS_SCORES] = _get_dataset(file, stored_id + _CLASS_SCORES_SUFFIX)
        size = arrays[ArrayName.SIZE]
        if size is not None and size.shape == _DLCT_SIZE_SHAPE:
            arrays[ArrayName.SIZE] = size[0][::-1]
        return arrays


def _decode_image_id(stored_id: str) -> str:
    if stored_id.startswith(ENCODED_ID_PREFIX):
        return unquote(stored_id.removeprefix(ENCODED_ID_PREFIX))
    return stored_id


def _get_dataset(file: h5py.File, name: str) -> h5py.Dataset | None:
    item = file.get(name)
    return item if isinstance(item, h5py.Dataset) else None


class _GroupLayout(Layout):
    """One group per image, as in VL-T5."""

    def get_arrays(self, file: h5py.File, image_id: str) -> ImageArrays:
        group = file[image_id]
        arrays = {name: group.get(dataset_name) for name, dataset_name in _GROUP_DATASETS.items()}
        if all(dataset_name in group for dataset_name in _GROUP_SIZE_DATASETS):
            arrays[ArrayName.SIZE] = np.hstack([group[dataset_name][()] for dataset_name in _GROUP_SIZE_DATASETS])
        return arrays


@dataclass
class _FlatLayout(Layout):
    """One dataset per image, named by its id, as in self-critical.pytorch and VLP."""

    primary_array: ArrayName

    def get_arrays(self, file: h5py.File, image_id: str) -> ImageArrays:
        dataset = file.get(image_id)
        if self.primary_array is ArrayName.BOXES:
            dataset = _DatasetSlice(dataset, np.s_[..., :4])
        return {self.primary_array: dataset}


@dataclass
class _DenseLayout(Layout):
    """All images in one dataset, in the order of a separate id list, as in bottom-up-attention-vqa and ban-vqa."""

    index_by_image_id: dict[str, int]

    def get_arrays(self, file: h5py.File, image_id: str) -> ImageArrays:
        image_index = self.index_by_image_id[image_id]
        selection: int | slice = image_index
        if _DENSE_ROW_RANGES in file:
            selection = slice(*map(int, file[_DENSE_ROW_RANGES][image_index]))

        def slice_dataset(name: str) -> _DatasetSlice | None:
            return _DatasetSlice(file[name], selection) if name in file else None

        boxes = slice_dataset(_DENSE_BOXES)
        return {
            ArrayName.FEATURES: slice_dataset(_DENSE_FEATURES),
            ArrayName.BOXES: boxes,
            ArrayName.SIZE: _infer_image_size(boxes, slice_dataset(_DENSE_NORMALIZED_BOXES)),
        }


@dataclass(frozen=True, slots=True)
class _DatasetSlice:
    """A lazy view of `dataset[selection]`. Like a dataset, it has a `shape` and is read with `[()]`."""

    dataset: h5py.Dataset
    selection: Any

    @property
    def shape(self) -> tuple[int, ...]:
        # Indexing a broadcast scalar computes the shape without allocating or reading.
        return np.broadcast_to(0, self.dataset.shape)[self.selection].shape

    def __getitem__(self, _: tuple[()]) -> np.ndarray:
        return self.dataset[self.selection]


def _infer_image_size(boxes: _DatasetSlice | None, normalized_boxes: _DatasetSlice | None) -> np.ndarray | None:
    """Return (width, height) as the ratio of `boxes` to `normalized_boxes`, or None if it is undefined."""
    if boxes is None or normalized_boxes is None:
        return None
    normalized_extent = normalized_boxes[()][:, 2:4].max(axis=0, initial=0)
    if not normalized_extent.all():
        return None
    return np.rint(boxes[()][:, 2:].max(axis=0) / normalized_extent)


def detect_layout(file: h5py.File, id_list_path: Path | None) -> tuple[Layout, list[str]]:
    """Return the layout of `file` and its image ids, which are empty if the layout is unknown.

    A dense file stores no ids, so they are read from `id_list_path`.
    """
    try:
        if _is_dense(file):
            image_ids = _read_dense_image_ids(file, id_list_path)
            return _DenseLayout({image_id: index for index, image_id in enumerate(image_ids)}), image_ids
        image_ids = _find_image_ids(file, DATASET_SUFFIXES[ArrayName.FEATURES])
        if image_ids:
            layout = _SuffixLayout(image_id for image_id in image_ids if image_id.startswith(ENCODED_ID_PREFIX))
            return layout, list(map(_decode_image_id, image_ids))
        image_ids = _find_image_ids(file, f"/{_GROUP_DATASETS[ArrayName.FEATURES]}")
        if image_ids:
            return _GroupLayout(), image_ids
        image_ids = _find_image_ids(file, "")
        if image_ids and "/" not in image_ids[0] and getattr(file[image_ids[0]], "ndim", 0) == 2:
            column_count = file[image_ids[0]].shape[1]
            return _FlatLayout(_ARRAY_NAME_BY_COLUMN_COUNT.get(column_count, ArrayName.FEATURES)), image_ids
        return _SuffixLayout(), []
    except (OSError, RuntimeError, KeyError) as error:
        raise ComproError(f"{file.filename} is corrupt: {error}") from error


def _is_dense(file: h5py.File) -> bool:
    if _DENSE_FEATURES not in file:
        return False
    # In the suffix layout, the image id "image" also gives a dataset of this name, but with two dimensions.
    return _DENSE_ROW_RANGES in file or getattr(file[_DENSE_FEATURES], "ndim", 0) == 3


def _read_dense_image_ids(file: h5py.File, id_list_path: Path | None) -> list[str]:
    image_count = len(file[_DENSE_ROW_RANGES if _DENSE_ROW_RANGES in file else _DENSE_FEATURES])
    if id_list_path is None:
        raise ComproError(
            f"{file.filename} stores no ids for its {image_count} images; pass --ids, a text file with one id per line"
        )
    image_ids = read_lines(id_list_path)
    unique_count = len(set(image_ids))
    if not len(image_ids) == unique_count == image_count:
        raise ComproError(
            f"--ids {id_list_path} has {len(image_ids)} ids ({unique_count} unique); "
            f"expected {image_count}, the number of images in {file.filename}"
        )
    return image_ids


def _find_image_ids(file: h5py.File, suffix: str) -> list[str]:
    """Return the link names in `file` that end with `suffix` and have no children, without the suffix."""
    encoded_suffix = suffix.encode()
    names: list[bytes] = []

    def visit_link(name: bytes) -> None:
        # A group, such as that of the directory "train_features", is visited directly before its first child.
        if names and name.startswith(names[-1] + b"/"):
            names.pop()
        if name.endswith(encoded_suffix):
            names.append(name)

    # The traversal is recursive, because an id that contains a slash creates a group.
    file.id.links.visit(visit_link)
    return [name.removesuffix(encoded_suffix).decode(errors="replace") for name in names]
