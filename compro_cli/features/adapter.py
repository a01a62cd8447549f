"""A linear map from another extractor's features to those that a model was trained on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from compro_cli.errors import ComproError
from compro_cli.features.image_features import EMPTY_LABEL, ImageFeatures, RegionOrigin
from compro_cli.features.statistics import FeatureSignature, FeatureStatistics, normalize_vectors

# The tensor names and metadata keys of a stored adapter. Released files depend on these values.
_PCA_MEAN_KEY = "centre"
_PCA_COMPONENTS_KEY = "axes"
_REGION_WEIGHTS_KEY = "to_region"
_IMAGE_WEIGHTS_KEY = "to_image"
_SOURCE_MEAN_KEY = "mean"
_SOURCE_STD_KEY = "std"
_SOURCE_EXTRACTOR_KEY = "source"
_TARGET_EXTRACTOR_KEY = "target"


@dataclass(frozen=True, slots=True)
class Adapter:
    source_signature: FeatureSignature  # The signature of the input features.
    target_extractor: str  # The extractor whose features the adapter predicts.
    pca_mean: np.ndarray  # (source_dim,)
    pca_components: np.ndarray  # (source_dim, component_count)
    region_weights: np.ndarray  # (2 * component_count + 1, target_dim)
    image_weights: np.ndarray  # (component_count + 1, target_dim)

    def adapt_features(self, image: ImageFeatures) -> ImageFeatures:
        """Return `image` with features of the target extractor, and with a region for the whole image.

        That region is the last, so the detector's regions keep their indices.
        """
        pca_scores = (apply_power_normalization(image.features) - self.pca_mean) @ self.pca_components
        region_inputs, image_inputs = build_design_matrices(pca_scores)
        features = np.vstack([region_inputs @ self.region_weights, image_inputs @ self.image_weights])
        if image.boxes is None:
            return ImageFeatures(image.image_id, features)
        normalized_boxes = np.vstack([image.get_normalized_boxes(), [0, 0, 1, 1]], dtype=np.float32)
        labels = image.labels and [*image.labels, EMPTY_LABEL]
        origins = [*map(image.get_origin, range(len(image.features))), RegionOrigin.DETECTED]
        return ImageFeatures(image.image_id, features, normalized_boxes, np.ones(2), labels, origins)

    def save(self, path: Path) -> None:
        weights = {
            _PCA_MEAN_KEY: self.pca_mean,
            _PCA_COMPONENTS_KEY: self.pca_components,
            _REGION_WEIGHTS_KEY: self.region_weights,
            _IMAGE_WEIGHTS_KEY: self.image_weights,
        }
        tensors = {key: array.astype(np.float16, order="C") for key, array in weights.items()}
        tensors[_SOURCE_MEAN_KEY] = self.source_signature.statistics.mean
        tensors[_SOURCE_STD_KEY] = self.source_signature.statistics.std
        metadata = {
            _SOURCE_EXTRACTOR_KEY: self.source_signature.extractor or "",
            _TARGET_EXTRACTOR_KEY: self.target_extractor,
        }
        path.write_bytes(save(tensors, metadata))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata()
                tensor_names = file.keys()
                tensors = {name: file.get_tensor(name).astype(np.float32) for name in tensor_names}
            statistics = FeatureStatistics(tensors[_SOURCE_MEAN_KEY], tensors[_SOURCE_STD_KEY])
            return cls(
                source_signature=FeatureSignature(metadata[_SOURCE_EXTRACTOR_KEY] or None, statistics),
                target_extractor=metadata[_TARGET_EXTRACTOR_KEY],
                pca_mean=tensors[_PCA_MEAN_KEY],
                pca_components=tensors[_PCA_COMPONENTS_KEY],
                region_weights=tensors[_REGION_WEIGHTS_KEY],
                image_weights=tensors[_IMAGE_WEIGHTS_KEY],
            )
        except (SafetensorError, KeyError, TypeError) as error:
            raise ComproError(f"adapter {path} is corrupt; run `compro adapt` again") from error


def apply_power_normalization(features: np.ndarray) -> np.ndarray:
    """Return the signed square root of `features`, with each row scaled to unit L2 norm."""
    # The square root reduces a detector's outlier activations, and the norm removes its scale.
    return normalize_vectors(np.copysign(np.sqrt(abs(features)), features))


def build_design_matrices(pca_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs of `region_weights` and `image_weights` for one image.

    `pca_scores` has shape (region_count, component_count). The image's input is the mean of its rows and an intercept
    term. A region's input is its own row followed by the image's input.
    """
    image_inputs = np.append(pca_scores.mean(axis=0), np.float32(1))[None]
    region_inputs = np.hstack([pca_scores, image_inputs.repeat(len(pca_scores), axis=0)])
    return region_inputs, image_inputs
