"""Fits an adapter by PCA and ridge regression on two extractors' features of the same boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compro_cli.features.adapter import Adapter, apply_power_normalization, build_design_matrices
from compro_cli.features.statistics import FeatureSignature, normalize_vectors

_COMPONENT_COUNT = 384
_RIDGE_PENALTIES = (0.3, 1, 3, 10, 30)  # Scaled for the PCA scores of unit vectors.
_VALIDATION_INTERVAL = 10  # One image in this many is held out to select the penalty.


class FeaturePair(NamedTuple):
    source_features: np.ndarray  # (region_count, source_dim)
    target_features: np.ndarray  # (region_count + 1, target_dim); the last row is the whole image.


def fit_adapter(pairs: list[FeaturePair], source: FeatureSignature, target: str) -> tuple[Adapter, float]:
    """Fit an adapter from features with the signature `source` to those of the extractor `target`.

    `pairs` has one element per image. Also return the mean cosine similarity between predicted and standardized target
    features, for the regions of held-out images.
    """
    source_features = np.vstack([apply_power_normalization(pair.source_features) for pair in pairs])
    pca_mean = source_features.mean(axis=0)
    source_features -= pca_mean
    # `eigh` returns the eigenvectors in ascending order of eigenvalue.
    eigenvectors = np.linalg.eigh(source_features.T @ source_features).eigenvectors
    pca_components = np.ascontiguousarray(eigenvectors[:, ::-1][:, :_COMPONENT_COUNT])

    image_offsets = np.cumsum([len(pair.source_features) for pair in pairs])[:-1]
    scores_by_image = np.split(source_features @ pca_components, image_offsets)
    region_inputs, image_inputs = zip(*map(build_design_matrices, scores_by_image), strict=True)
    region_weights, similarity = _fit_ridge_regression(region_inputs, [pair.target_features[:-1] for pair in pairs])
    image_weights, _ = _fit_ridge_regression(image_inputs, [pair.target_features[-1:] for pair in pairs])
    return Adapter(source, target, pca_mean, pca_components, region_weights, image_weights), similarity


def _fit_ridge_regression(
    inputs_by_image: Sequence[np.ndarray], targets_by_image: Sequence[np.ndarray]
) -> tuple[np.ndarray, float]:
    """Return the weights, fitted on all images, and the validation similarity of the selected penalty.

    The last column of each of `inputs_by_image` is the intercept term.
    """
    is_validation_image = np.arange(len(inputs_by_image)) % _VALIDATION_INTERVAL == 0
    validation_mask = is_validation_image.repeat([len(image_inputs) for image_inputs in inputs_by_image])
    inputs = np.vstack(inputs_by_image)
    targets = np.vstack(targets_by_image)
    target_mean = targets.mean(axis=0)
    target_std = targets.std(axis=0) + 1e-6
    targets = (targets - target_mean) / target_std

    gram_matrix = inputs.T @ inputs
    moment_matrix = inputs.T @ targets
    validation_inputs = inputs[validation_mask]
    validation_targets = targets[validation_mask]
    train_gram_matrix = gram_matrix - validation_inputs.T @ validation_inputs
    train_moment_matrix = moment_matrix - validation_inputs.T @ validation_targets

    def evaluate_penalty(penalty: float) -> float:
        train_weights = _solve_ridge(train_gram_matrix, train_moment_matrix, penalty)
        return _compute_mean_cosine_similarity(validation_inputs @ train_weights, validation_targets)

    best_similarity, best_penalty = max((evaluate_penalty(penalty), penalty) for penalty in _RIDGE_PENALTIES)
    weights = _solve_ridge(gram_matrix, moment_matrix, best_penalty).astype(np.float32)

    # Ridge regression shrinks the predictions, and low-variance features give generic captions. Rescale the
    # predictions to the mean and standard deviation of the targets.
    predictions = inputs @ weights
    weights[-1] -= predictions.mean(axis=0)
    weights *= target_std / (predictions.std(axis=0) + 1e-6)
    weights[-1] += target_mean
    return weights, best_similarity


def _solve_ridge(gram_matrix: np.ndarray, moment_matrix: np.ndarray, penalty: float) -> np.ndarray:
    return np.linalg.solve(gram_matrix + penalty * np.eye(len(gram_matrix)), moment_matrix)


def _compute_mean_cosine_similarity(predictions: np.ndarray, targets: np.ndarray) -> float:
    return float(np.vecdot(normalize_vectors(predictions), normalize_vectors(targets)).mean())
