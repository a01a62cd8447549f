import shutil

import numpy as np
import pytest
from PIL import Image

from compro_cli.features.store import FeatureStore
from tests.cli import format_json_lines, parse_json_lines, run_cli, start_cli, wait_for_journal_writes


@pytest.mark.slow
def test_extract_writes_detections_and_requested_boxes(tmp_path, demo_image_directory, demo_images, one_layer_bundle):
    image_directory = tmp_path / "images"
    (image_directory / "pets").mkdir(parents=True)
    shutil.copy(demo_image_directory / "cat.png", image_directory / "pets")
    (image_directory / "broken.jpg").write_text("not an image")
    rows = [
        {"image_id": "pets/cat", "boxes": [[[10, 10, 50, 50]]], "image_size": [100, 100]},
        {"image_id": "pets/cat.png", "boxes": [[[0, 0, 90, 60]], [[0, 0, 90, 60]]]},
    ]
    controls_path = tmp_path / "controls.jsonl"
    controls_path.write_text(format_json_lines(rows))
    features_path = tmp_path / "features.h5"

    result = run_cli("extract", image_directory, "-o", features_path, "--boxes", controls_path, status=3)
    assert "broken.jpg" in result.stderr
    with FeatureStore(features_path) as store:
        assert store.image_ids == ["pets/cat"]
        image = store.read_image("pets/cat")
    assert image.labels == ["image", "cat", "", ""]
    assert image.size.tolist() == [451, 300]
    expected_boxes = [[0, 0, 451, 300], [0, 0, 90, 60], [45.1, 30, 225.5, 150]]
    np.testing.assert_allclose(image.boxes[[0, 2, 3]], expected_boxes, atol=1e-3)
    # The demo's features come from the extractor that the starters were trained with.
    assert np.corrcoef(image.features[0], demo_images["cat"].features[0])[0, 1] > 0.99

    captions = parse_json_lines(run_cli("caption", features_path, controls_path, "--model", one_layer_bundle).stdout)
    assert [row["region_match"] for row in captions] == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.slow
def test_resumed_shards_match_uninterrupted_extraction(tmp_path, demo_image_directory):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    with Image.open(demo_image_directory / "coffee.png") as image:
        for index in range(12):
            image.rotate(5 * index).save(image_directory / f"{index}.jpg")
    expected_path = tmp_path / "expected.h5"
    run_cli("extract", image_directory, "-o", expected_path)

    shard_directory = tmp_path / "shards"
    interrupted_path = shard_directory / "1.h5"
    arguments = ["extract", image_directory, "-o", interrupted_path, "--shard", "1/2"]
    with start_cli(*arguments) as process:
        try:
            wait_for_journal_writes(process, interrupted_path, 3)  # The first writes may only create the journal.
        finally:
            process.kill()
    assert not interrupted_path.exists()
    assert "resuming" in run_cli(*arguments).stderr
    run_cli("extract", image_directory, "-o", shard_directory / "0.h5", "--shard", "0/2")

    with FeatureStore(expected_path) as expected_store, FeatureStore(shard_directory) as actual_store:
        assert actual_store.image_ids == expected_store.image_ids
        for image_id in expected_store.image_ids:
            expected = expected_store.read_image(image_id)
            actual = actual_store.read_image(image_id)
            assert actual.labels == expected.labels
            np.testing.assert_array_equal(actual.features, expected.features)
