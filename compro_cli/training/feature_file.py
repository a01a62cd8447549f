"""The features of a run's images as one matrix, so that examples and batches hold only indices into it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import FeatureStore
from compro_cli.storage.write_errors import translate_write_errors


class FeatureFile:
    """Copies images from `feature_store` to `file`. The page cache then holds as much of it as fits in memory."""

    def __init__(self, feature_store: FeatureStore, feature_dim: int, file: IO[bytes]) -> None:
        self._feature_store = feature_store
        self._feature_dim = feature_dim
        self._file = file
        self._images: dict[str, ImageFeatures] = {}
        self._region_count = 0

    def add_image(self, image_id: str) -> ImageFeatures:
        """Return the image, with the matrix's row indices as its `features`. Raise RowError if it is invalid."""
        stored_id = self._feature_store.resolve_id(image_id)
        if stored_id not in self._images:
            image = self._feature_store.read_image(stored_id)
            image.validate_feature_dim(self._feature_dim)
            self._file.write(image.features.tobytes())
            self._images[stored_id] = replace(image, features=self._region_count + np.arange(len(image.features)))
            self._region_count += len(image.features)
        return self._images[stored_id]

    def map_matrix(self) -> np.ndarray:
        """Return the features of the images added so far, shape (region_count, feature_dim)."""
        self._file.flush()
        return np.asarray(np.memmap(self._file, np.float32, "r+", shape=(self._region_count, self._feature_dim)))


@contextmanager
def open_feature_file(feature_store: FeatureStore, feature_dim: int, output_directory: Path) -> Iterator[FeatureFile]:
    """Yield a temporary FeatureFile on the file system of `output_directory`, as /tmp may be small or in memory."""
    paths = [output_directory, *output_directory.absolute().parents]
    directory = next(path for path in paths if path.is_dir())
    with translate_write_errors(output_directory), tempfile.TemporaryFile(dir=directory) as file:
        yield FeatureFile(feature_store, feature_dim, file)
