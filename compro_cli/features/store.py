"""Reads region features from HDF5 files in any known layout, and writes them in compro's layout."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Self
from urllib.parse import quote

import h5py
import numpy as np

from compro_cli.errors import ComproError, RowError
from compro_cli.features.hdf5 import (
    DATASET_SUFFIXES,
    ENCODED_ID_PREFIX,
    create_hdf5_file,
    open_hdf5_file,
    read_extractor,
)
from compro_cli.features.image_features import ArrayName, ImageArrays, ImageFeatures, read_classes
from compro_cli.features.layouts import Layout, detect_layout
from compro_cli.storage.files import hash_file_metadata, list_visible_files
from compro_cli.tables.image_ids import ImageIdResolver

HDF5_SUFFIXES = (".h5", ".hdf5")
_MAX_OPEN_FILES = 32


@dataclass(frozen=True, slots=True, weakref_slot=True)
class FeatureSource:
    """The location of region features.

    Attributes:
        path: An HDF5 file, or a directory of HDF5 files.
        ids: A text file of image ids in row order, for features that are stored in one dense array.
        classes: A text file of the detector's class names, for features that store class scores or class ids.
        image_errors: {image id: error message} for the images whose extraction failed.
        fingerprint: An identifier of the content. It replaces the hash of the files' metadata.
        file_names: {image id: path relative to the images' directory}, if the features were extracted from images.
    """

    path: Path
    ids: Path | None = None
    classes: Path | None = None
    image_errors: Mapping[str, str] = field(default_factory=dict)
    fingerprint: str | None = None
    file_names: Mapping[str, str] = field(default_factory=dict)


class FeatureStore:
    """Random access to the images of `source`. Only the index of image ids is held in memory."""

    def __init__(self, source: FeatureSource | Path) -> None:
        if isinstance(source, Path):
            source = FeatureSource(source)
        if not source.path.exists():
            raise ComproError(f"{source.path} does not exist; expected an HDF5 file or a directory")
        self.path = source.path
        self._source = source
        self._class_names = read_classes(source.classes)
        self._open_file = lru_cache(maxsize=_MAX_OPEN_FILES)(open_hdf5_file)
        self._layouts: dict[Path, Layout] = {}
        # {primary array of a file: {image id: file path}}
        self._file_index: dict[ArrayName, dict[str, Path]] = defaultdict(dict)

        extractors = set()
        for file_path in list_visible_files(self.path, HDF5_SUFFIXES):
            self._index_file(file_path)
            extractors.add(read_extractor(self._open_file(file_path)))
        if not extractors:
            raise ComproError(f"found no features at {self.path}; expected an HDF5 file, as `compro extract` writes")
        if len(extractors) > 1:
            extractor_names = ", ".join(map(str, extractors))
            raise ComproError(f"the files in {self.path} come from different extractors: {extractor_names}")
        path_by_image_id = self._file_index[ArrayName.FEATURES]
        if not path_by_image_id:
            raise ComproError(f"{self.path} has no images in a known layout, such as datasets named <id>_features")
        # The id of a failed image must resolve, so that `read_image` can report its error.
        path_by_image_id |= dict.fromkeys(source.image_errors, self.path)

        self.file_paths = [*self._layouts, *filter(None, [source.ids, source.classes])]
        self.extractor = extractors.pop()
        self.image_ids = sorted(path_by_image_id)
        self._id_resolver = ImageIdResolver(path_by_image_id, self.path.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._open_file.cache_clear()  # h5py closes a file when its last reference is released.

    def compute_fingerprint(self) -> str:
        """Return the fingerprint of the source if it has one, and otherwise a hash of the files' metadata."""
        if self._source.fingerprint is not None:
            return self._source.fingerprint
        return hash_file_metadata(self.file_paths)

    def resolve_id(self, image_id: str) -> str:
        """Return the stored id that `image_id` refers to. Raise RowError if there is not exactly one."""
        return self._id_resolver.resolve_id(image_id)

    def get_file_name(self, image_id: str) -> str | None:
        """Return the file name of `image_id`, or None if the source has none. Raise RowError if it does not resolve."""
        return self._source.file_names.get(self.resolve_id(image_id))

    def read_image(self, image_id: str) -> ImageFeatures:
        """Return the features of `image_id`. Raise RowError if the id does not resolve or the image is invalid."""
        stored_id = self.resolve_id(image_id)
        if stored_id in self._source.image_errors:
            raise RowError(self._source.image_errors[stored_id])
        file_paths = [paths[stored_id] for paths in self._file_index.values() if stored_id in paths]
        arrays: ImageArrays = {}
        try:
            for file_path in file_paths:
                file_arrays = self._layouts[file_path].get_arrays(self._open_file(file_path), stored_id)
                arrays |= {name: array for name, array in file_arrays.items() if array is not None}
        except (OSError, LookupError, ValueError) as error:
            raise RowError(f"image {stored_id} is corrupt: {error}") from error
        return ImageFeatures.from_arrays(stored_id, arrays, self._class_names)

    def _index_file(self, file_path: Path) -> None:
        layout, image_ids = detect_layout(self._open_file(file_path), self._source.ids)
        self._layouts[file_path] = layout
        path_by_image_id = self._file_index[layout.primary_array]
        for image_id in image_ids:
            first_path = path_by_image_id.setdefault(image_id, file_path)
            if first_path is not file_path:
                raise ComproError(f"image {image_id} is in both {first_path} and {file_path}; remove one")


def write_features(path: Path, images: Iterable[ImageFeatures], extractor: str | None) -> None:
    """Write `images` to the HDF5 file `path`, with the name of their `extractor` if it is known."""
    with create_hdf5_file(path, extractor) as file:
        group_names: set[str] = set()
        for image in images:
            stored_id = _assign_stored_id(file, image.image_id, group_names)
            arrays = image.get_arrays()
            for name, strings in ((ArrayName.LABELS, image.labels), (ArrayName.ORIGINS, image.origins)):
                if strings is not None:
                    arrays[name] = np.array([string.encode() for string in strings])
            for name, array in arrays.items():
                file[stored_id + DATASET_SUFFIXES[name]] = array


def _assign_stored_id(file: h5py.File, image_id: str, group_names: set[str]) -> str:
    """Return `image_id`, or its encoded form if its names conflict in `file`. Add its groups to `group_names`."""
    directories = image_id.split("/")[:-1]
    new_group_names = [name for name in accumulate(directories, "{}/{}".format) if name not in group_names]
    if (
        image_id.startswith(ENCODED_ID_PREFIX)
        or any(directory in ("", ".") for directory in directories)  # HDF5 drops these from a path.
        or any(image_id + suffix in group_names for suffix in DATASET_SUFFIXES.values())
        or any(name in file for name in new_group_names)
    ):
        return ENCODED_ID_PREFIX + quote(image_id, safe="")
    group_names.update(new_group_names)
    return image_id
