import shutil
from dataclasses import replace

import numpy as np
import pytest

from compro_cli.assets import BOTTOM_UP_ADAPTER
from compro_cli.captioning.validation import select_adapter
from compro_cli.features.adapter import Adapter
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import FeatureStore, write_features
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import ADAPTER_FILE
from tests.cli import parse_json_lines, run_cli


@pytest.mark.slow
def test_adapted_checkpoint_accepts_rejected_features(tmp_path, demo_images, demo_image_directory, one_layer_gpt2):
    # The other detector is a random projection of compro's. Three copies of each image exceed the minimum count.
    projection = np.random.default_rng(0).standard_normal((768, 100), np.float32)
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    source_images = {}
    for image_id, image in demo_images.items():
        for copy_index in range(3):
            copy_id = f"{image_id}{copy_index}"
            shutil.copy(demo_image_directory / f"{image_id}.png", image_directory / f"{copy_id}.png")
            source_images[copy_id] = replace(image, image_id=copy_id, features=image.features @ projection)
    features_path = tmp_path / "source.h5"
    write_features(features_path, source_images.values(), None)
    assert f"compro adapt {features_path}" in run_cli("caption", features_path, status=1).stderr

    checkpoint_directory = tmp_path / "adapted"
    assert "only 12 images" in run_cli("adapt", features_path, image_directory, "-o", checkpoint_directory).stderr
    adapter = Adapter.load(checkpoint_directory / ADAPTER_FILE)
    for image_id, expected in demo_images.items():
        actual_features = adapter.adapt_features(source_images[f"{image_id}0"]).features[
            :-1
        ]  # The adapter appends the whole image.
        assert np.corrcoef(actual_features.ravel(), expected.features.ravel())[0, 1] > 0.9

    rows = [{"image_id": "photographer0", "regions": [1]}]
    result = run_cli("caption", features_path, "-", "--model", checkpoint_directory, rows=rows)
    (output_row,) = parse_json_lines(result.stdout)
    assert output_row["caption"]


def get_bottom_up_channel_means():
    return Adapter.load(BOTTOM_UP_ADAPTER).source_signature.statistics.mean


def write_synthetic_features(path, channel_means):
    features = np.random.default_rng(0).exponential(channel_means, (36, 2048)).astype(np.float32)
    write_features(path, [ImageFeatures("1", features)], None)


def test_packaged_adapter_accepts_bottom_up_features(tmp_path, one_layer_bundle):
    features_path = tmp_path / "features.h5"
    write_synthetic_features(features_path, get_bottom_up_channel_means())
    assert "packaged adapter" in run_cli("caption", features_path, "--model", one_layer_bundle).stderr
    with FeatureStore(features_path) as store:
        adapter = select_adapter(store, list(map(store.read_image, store.image_ids)), Bundle.load(one_layer_bundle))
        assert adapter.adapt_features(store.read_image("1")).features.shape == (37, 768)


def test_packaged_adapter_rejects_other_features_of_same_dimension(tmp_path, one_layer_bundle):
    features_path = tmp_path / "features.h5"
    write_synthetic_features(features_path, get_bottom_up_channel_means()[::-1])
    stderr = run_cli("caption", features_path, "--model", one_layer_bundle, status=1).stderr
    assert "2048" in stderr
    assert f"compro adapt {features_path}" in stderr
