import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.statistics import FeatureSignature, FeatureStatistics
from compro_cli.features.store import write_features
from tests.cli import run_cli


def test_signature_matches_single_region_without_extractor_name(demo_images, one_layer_bundle):
    tensors = load_file(one_layer_bundle / "statistics.safetensors")
    expected = FeatureSignature("siglip", FeatureStatistics(tensors["mean"], tensors["std"]))
    for image_id, image in demo_images.items():
        statistics = FeatureStatistics.from_images([ImageFeatures(image_id, image.features[:1])])
        assert FeatureSignature(None, statistics).describe_mismatch(expected) is None


@pytest.mark.parametrize(
    ("transform", "extractor", "message"),
    [
        (lambda features: np.tile(features, 2), None, "dimension 1536, but the model expects 768"),
        (lambda features: features[:, ::-1], None, "other statistics"),
        (lambda features: features / np.linalg.norm(features, axis=1, keepdims=True), None, "other statistics"),
        (lambda features: features, "bottom-up", "come from bottom-up"),
    ],
    ids=["dimension", "channel_order", "scale", "extractor_name"],
)
def test_signature_mismatch_stops_caption_job(tmp_path, demo_images, one_layer_bundle, transform, extractor, message):
    images = [ImageFeatures(image_id, transform(image.features)) for image_id, image in demo_images.items()]
    write_features(tmp_path / "features.h5", images, extractor)
    result = run_cli("caption", tmp_path / "features.h5", "--model", one_layer_bundle, status=1)
    assert re.search(f"{message}.*compro train", result.stderr)
