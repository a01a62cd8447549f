"""Per-channel feature statistics, which identify features that a model was not trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from compro_cli.errors import ComproError, RowError
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import FeatureStore

SIGNATURE_IMAGE_COUNT = 32  # The sample size that identifies a feature file's extractor.
_MAX_SCALE_RATIO = 3.0
_MIN_MEAN_CORRELATION = 0.3
_MAX_CENTERED_MEAN_RATIO = 0.15


@dataclass(frozen=True, slots=True)
class FeatureStatistics:
    mean: np.ndarray  # (feature_dim,)
    std: np.ndarray  # (feature_dim,)

    @classmethod
    def from_images(cls, images: list[ImageFeatures]) -> Self:
        features = np.concatenate([image.features for image in images])
        mean = features.mean(axis=0, dtype=np.float64)
        std = features.std(axis=0, dtype=np.float64)
        # The lower bound prevents standardization from amplifying a nearly constant channel.
        min_std = 0.01 * std.mean() + 1e-6
        return cls(mean.astype(np.float32), np.maximum(std, min_std).astype(np.float32))

    def is_similar_to(self, expected: "FeatureStatistics") -> bool:
        """Return whether these statistics and `expected` may come from the same extractor.

        A sample of one atypical image must pass, so only the overall scale and the correlation of the means are tested.
        """
        expected_scale = expected._root_mean_square
        if not expected_scale / _MAX_SCALE_RATIO < self._root_mean_square < expected_scale * _MAX_SCALE_RATIO:
            return False
        # The mean of centered features does not identify their extractor.
        if expected.mean.std() < _MAX_CENTERED_MEAN_RATIO * expected.std.mean():
            return True
        return bool(self.mean.std() > 0 and np.corrcoef(self.mean, expected.mean)[0, 1] > _MIN_MEAN_CORRELATION)

    @property
    def _root_mean_square(self) -> float:
        return float(np.sqrt(np.mean(self.mean**2 + self.std**2)))


@dataclass(frozen=True, slots=True)
class FeatureSignature:
    extractor: str | None
    statistics: FeatureStatistics

    def describe_mismatch(self, expected: "FeatureSignature") -> str | None:
        """Return None if this signature matches `expected`, and otherwise the end of the sentence "The features"."""
        feature_dim = len(self.statistics.mean)
        expected_dim = len(expected.statistics.mean)
        if feature_dim != expected_dim:
            return f"have dimension {feature_dim}, but the model expects {expected_dim}"
        if self.extractor and expected.extractor:
            if self.extractor == expected.extractor:
                return None
            return f"come from {self.extractor}, but the model expects {expected.extractor}"
        if self.statistics.is_similar_to(expected.statistics):
            return None
        return "have other statistics than the model expects, so they come from another extractor"


def sample_images(features: FeatureStore, image_ids: Sequence[str], max_count: int) -> list[ImageFeatures]:
    """Read at most `max_count` evenly spaced images of `image_ids` from `features`.

    Invalid images, and those without the most common feature dimension, are skipped. They become row errors later.
    """
    stride = math.ceil(len(image_ids) / max_count)
    images = []
    last_error = None
    for image_id in image_ids[::stride]:
        try:
            images.append(features.read_image(image_id))
        except RowError as error:
            last_error = error
    if not images:
        raise ComproError(f"{features.path} has no usable features: {last_error}")
    feature_dim = np.bincount([image.features.shape[1] for image in images]).argmax()
    return [image for image in images if image.features.shape[1] == feature_dim]


def sample_statistics(features: FeatureStore, image_ids: Sequence[str], max_count: int) -> FeatureStatistics:
    """Return the statistics of the images that `sample_images` reads."""
    return FeatureStatistics.from_images(sample_images(features, image_ids, max_count))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along their last axis. A zero vector is unchanged."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
