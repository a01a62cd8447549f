import os
import shutil
from dataclasses import replace

import pyarrow as pa
import pytest
from PIL import Image

from compro_cli.extraction import config
from compro_cli.extraction.cache import extract_cached_features
from compro_cli.extraction.image_sets import find_images
from compro_cli.features.store import FeatureStore
from compro_cli.signals.region_options import RegionOptions
from compro_cli.tables.image_ids import Shard
from compro_cli.tables.readers import ArrowTable
from tests.cli import parse_json_lines, run_cli


@pytest.fixture
def image_directory(tmp_path):
    """Images "a" and "b", whose red values are 1 and 2."""
    directory = tmp_path / "images"
    directory.mkdir()
    write_image(directory / "a.png", red=1)
    write_image(directory / "b.png", red=2)
    return directory


def write_image(path, red):
    Image.new("RGB", (16, 16), (red, 0, 0)).save(path)


def extract_images(directory, boxes=()):
    """Return the cached FeatureSource of `directory`, with each of `boxes` requested in image "a"."""
    rows = [{"image_id": "a", "boxes": [[box]]} for box in boxes]
    table = ArrowTable(pa.Table.from_pylist(rows)) if rows else None
    return extract_cached_features(find_images(directory), table, Shard(), "cpu")


def read_features(source, image_id):
    with FeatureStore(source) as store:
        return store.read_image(image_id)


def test_cache_reuses_unchanged_images(stub_models, image_directory):
    assert extract_images(image_directory) == extract_images(image_directory)
    assert stub_models.batches == [[1], [2]]


def test_cache_invalidates_only_modified_image(stub_models, image_directory):
    original_source = extract_images(image_directory)
    path = image_directory / "a.png"
    write_image(path, red=3)

    source = extract_images(image_directory)
    assert stub_models.batches == [[1], [2], [3]]
    assert [read_features(source, image_id).features[0, 0] for image_id in "ab"] == [3, 2]
    assert source.fingerprint != original_source.fingerprint


def test_cache_is_keyed_by_content(stub_models, image_directory):
    paths = [image_directory / "c.bmp", image_directory / "d.bmp"]
    for red_values in ([3, 4], [4, 3]):
        for path, red in zip(paths, red_values, strict=True):
            write_image(path, red)
            os.utime(path, (0, 0))
        source = extract_images(image_directory)
        assert [read_features(source, image_id).features[0, 0] for image_id in "cd"] == red_values
    assert stub_models.batches == [[1], [2], [3], [4]]


@pytest.mark.parametrize(
    ("name", "changes"),
    [("DETECTOR", {"min_confidence": 0.5}), ("ENCODER", {"revision": "0"}), ("LOCATOR", {"min_score": 0.5})],
)
def test_cache_is_keyed_by_model_config(stub_models, image_directory, monkeypatch, name, changes):
    original_source = extract_images(image_directory)
    monkeypatch.setattr(config, name, replace(getattr(config, name), **changes))
    assert extract_images(image_directory).fingerprint != original_source.fingerprint
    assert stub_models.batches == [[1], [2], [1], [2]]


def test_cache_removes_feature_file_only_when_unreferenced(stub_models, image_directory):
    first_source = extract_images(image_directory)
    first_path = first_source.path
    second_source = extract_images(image_directory, [[0, 0, 8, 8]])
    assert len(read_features(first_source, "a").boxes) == 1
    del first_source
    extract_images(image_directory, [[0, 0, 4, 4]])
    assert not first_path.exists()
    assert second_source.path.exists()


def test_cache_extracts_again_only_for_unmatched_names(stub_models, image_directory):
    def extract_names(*names):
        return extract_cached_features(
            find_images(image_directory), None, Shard(), "cpu", row_defaults={"mention": list(names)}
        )

    stub_models.detected_labels = ["cat"]
    assert extract_names("kitten") == extract_names("cats") == extract_names()
    assert len(stub_models.batches) == 2
    source = extract_names("cat", "Tree")
    assert read_features(source, "b").labels == ["image", "cat", "tree"]
    assert extract_names("tree") == source
    assert len(stub_models.batches) == 4


def test_default_names_apply_only_to_rows_without_regions(stub_models, image_directory):
    table = ArrowTable(pa.table({"image_id": ["a", "b"], "boxes": [[[[2, 2, 4, 4]]], None]}))
    options = RegionOptions(box_format="xywh")
    source = extract_cached_features(
        find_images(image_directory), table, Shard(), "cpu", options, {"mention": ["tree"]}
    )
    assert [read_features(source, image_id).labels for image_id in "ab"] == [["image", ""], ["image", "tree"]]
    assert read_features(source, "a").boxes[1].tolist() == [2, 2, 6, 6]


def test_get_file_name_resolves_image_id(stub_models, image_directory):
    (image_directory / "a_labels").mkdir()
    write_image(image_directory / "a_labels" / "c.PNG", red=3)
    (image_directory / "007.jpg").write_text("not an image")
    with FeatureStore(extract_images(image_directory)) as store:
        assert list(map(store.get_file_name, ["a.png", "a_labels/c", "7"])) == ["a.png", "a_labels/c.PNG", "007.jpg"]


def test_cache_invalidates_only_image_with_changed_boxes(stub_models, image_directory):
    original_source = extract_images(image_directory, [[0, 0, 8, 8]])
    source = extract_images(image_directory, [[4, 4, 12, 12]])
    assert stub_models.batches == [[1], [2], [1]]
    assert read_features(source, "a").boxes.tolist() == [[0, 0, 16, 16], [4, 4, 12, 12]]
    assert source.fingerprint != original_source.fingerprint


def test_cache_ignores_box_order_and_duplicates(stub_models, image_directory):
    boxes = [[0, 0, 8, 8], [4, 4, 12, 12]]
    assert extract_images(image_directory, boxes) == extract_images(image_directory, 2 * boxes[::-1])
    assert stub_models.batches == [[1], [2]]


def test_fingerprint_is_stable_after_cache_deletion(stub_models, image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with FeatureStore(extract_images(image_directory)) as store:
        expected = store.compute_fingerprint()
    shutil.rmtree(tmp_path / "cache")
    with FeatureStore(extract_images(image_directory)) as store:
        assert store.compute_fingerprint() == expected
    assert stub_models.batches == [[1], [2], [1], [2]]


def test_controls_extracts_on_requested_device(stub_models, image_directory):
    result = run_cli("controls", image_directory, "--per-image", 1, "--device", "cuda:1")
    assert [row["image_id"] for row in parse_json_lines(result.stdout)] == ["a", "b"]
    assert set(stub_models.device_names) == {"cuda:1"}
