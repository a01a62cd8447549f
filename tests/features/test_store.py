from dataclasses import replace
from itertools import permutations

import h5py
import numpy as np
import pytest

from compro_cli.errors import ComproError, RowError
from compro_cli.features.image_features import ImageFeatures, RegionOrigin
from compro_cli.features.store import FeatureSource, FeatureStore, write_features
from compro_cli.storage.files import hash_file_metadata

IMAGE = ImageFeatures(
    "2020/é.b", np.ones((2, 3), np.float32), np.ones((2, 4), np.float32), np.array([4, 3]), ["café", ""]
)


@pytest.fixture
def features_path(tmp_path):
    return tmp_path / "features.h5"


def create_store(path, datasets, **dataset_options):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **dataset_options)
    return FeatureStore(path)


def test_store_round_trips_id_with_slash(features_path):
    write_features(features_path, [IMAGE], "siglip")
    with FeatureStore(features_path) as store:
        actual = store.read_image(IMAGE.image_id)
        assert store.image_ids == [IMAGE.image_id]
        assert store.extractor == "siglip"
    assert actual.labels == IMAGE.labels
    np.testing.assert_array_equal(actual.features, IMAGE.features)
    np.testing.assert_array_equal(actual.boxes, IMAGE.boxes)
    np.testing.assert_array_equal(actual.size, IMAGE.size)


def test_write_features_uses_stored_names(features_path):
    write_features(features_path, [IMAGE], "siglip")
    with h5py.File(features_path) as file:
        assert dict(file.attrs) == {"compro_format": 1, "extractor": "siglip"}
        assert set(file["2020"]) == {"é.b_features", "é.b_boxes", "é.b_size", "é.b_labels"}


@pytest.mark.parametrize("dtype", ["float16", "float64", ">f4"])
def test_read_image_converts_to_float32(features_path, dtype):
    with create_store(features_path, {"7_features": np.full((2, 3), 0.5, dtype)}, compression="gzip") as store:
        image = store.read_image("7")
        assert store.extractor is None
    np.testing.assert_array_equal(image.features, np.full((2, 3), 0.5, np.float32), strict=True)
    assert image.boxes is None
    assert image.labels is None


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"a_features": [[1, np.nan]]}, "not finite"),
        ({"a_features": [[1, np.inf]]}, "not finite"),
        ({"a_features": np.empty((0, 2))}, "no regions"),
        ({"a_features": [[1.0]], "a_boxes": np.ones((2, 4))}, r"boxes of shape \(2, 4\); expected \(1, 4\)"),
        ({"a_features": np.ones((1001, 2))}, r"the maximum is \(1000, 8192\)"),
    ],
)
def test_read_image_rejects_invalid_arrays(features_path, datasets, message):
    with create_store(features_path, datasets) as store, pytest.raises(RowError, match=message):
        store.read_image("a")


def test_read_image_rejects_oversized_dataset_without_reading_it(features_path):
    with h5py.File(features_path, "w") as file:
        file.create_dataset("a_features", (10**9, 2048), "f4", chunks=(1, 2048))
    with FeatureStore(features_path) as store, pytest.raises(RowError, match="the maximum is"):
        store.read_image("a")


def test_read_image_does_not_rescan_file_for_inexact_id(features_path, monkeypatch):
    with create_store(features_path, {f"{index}_features": [[1.0]] for index in range(50)}) as store:
        monkeypatch.setattr("compro_cli.features.store.detect_layout", None)
        monkeypatch.setattr(h5py.Group, "__iter__", None)
        assert store.read_image("0049.jpg").image_id == "49"
        with pytest.raises(RowError, match="is not in"):
            store.read_image("50")


def test_store_merges_files_in_directory(tmp_path, demo_images):
    for image_id, image in demo_images.items():
        write_features(tmp_path / f"{image_id}.h5", [image], "siglip")
    with FeatureStore(tmp_path) as store:
        assert store.image_ids == list(demo_images)
        np.testing.assert_array_equal(store.read_image("coffee").features, demo_images["coffee"].features)


@pytest.mark.parametrize(
    ("images", "extractor", "message"),
    [([IMAGE], "siglip", f"image {IMAGE.image_id} is in both"), ([], "bottom-up", "different extractors")],
)
def test_store_rejects_inconsistent_files(tmp_path, images, extractor, message):
    write_features(tmp_path / "first.h5", [IMAGE], "siglip")
    write_features(tmp_path / "second.h5", images, extractor)
    with pytest.raises(ComproError, match=message):
        FeatureStore(tmp_path)


def test_compute_fingerprint_prefers_source_fingerprint(features_path):
    write_features(features_path, [IMAGE], "siglip")
    with FeatureStore(features_path) as store:
        assert store.compute_fingerprint() == hash_file_metadata([features_path])
    with FeatureStore(FeatureSource(features_path, fingerprint="cache-key")) as store:
        assert store.compute_fingerprint() == "cache-key"


@pytest.mark.parametrize(
    ("origins", "expected_indices"), [(None, {1}), ([RegionOrigin.LOCATED, RegionOrigin.DETECTED], {0})]
)
def test_requested_indices_follow_stored_origins_or_else_labels(features_path, origins, expected_indices):
    write_features(features_path, [ImageFeatures.from_bytes(replace(IMAGE, origins=origins).to_bytes())], None)
    with FeatureStore(features_path) as store:
        image = store.read_image(IMAGE.image_id)
    assert image.origins == origins
    assert image.get_requested_indices() == expected_indices


@pytest.mark.parametrize(
    "image_ids", [*permutations(["a", "a_labels/b%20", "a_features/c/d"]), ("a/b", "a//b", "./a/b", ".encoded_ids/a")]
)
def test_store_round_trips_ids_with_conflicting_names(features_path, image_ids):
    images = [replace(IMAGE, image_id=image_id, labels=[image_id, ""]) for image_id in image_ids]
    write_features(features_path, images, None)
    with FeatureStore(features_path) as store:
        assert store.image_ids == sorted(image_ids)
        assert tuple(store.read_image(image_id).labels[0] for image_id in image_ids) == image_ids


def test_read_image_swaps_dlct_size(features_path):
    with create_store(features_path, {"7_features": [[1.0]], "7_size": [[480, 640]]}) as store:
        assert store.read_image("7").size.tolist() == [640, 480]


def test_store_reports_missing_path(features_path):
    with pytest.raises(ComproError, match=r"features\.h5 does not exist"):
        FeatureStore(features_path)
