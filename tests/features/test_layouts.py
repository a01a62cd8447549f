import h5py
import numpy as np
import pytest

from compro_cli.errors import ComproError, RowError
from compro_cli.features.store import FeatureSource, FeatureStore
from tests.features.reference_image import (
    BOXES,
    CLASS_IDS,
    CLASSES_TEXT,
    FEATURES,
    LABELS,
    SIZE,
    assert_contains_reference_image,
)

SPATIAL_FEATURES = np.hstack([BOXES / np.tile(SIZE, 2), np.ones((3, 2))])
GROUP_DATASETS = {"features": FEATURES, "boxes": BOXES, "obj_id": CLASS_IDS, "img_w": 40, "img_h": 30}
OTHER_FEATURES = np.ones((3, 8))


def write_datasets(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


@pytest.fixture
def source(tmp_path):
    """A source with an id list and a class list. Each test writes its HDF5 file."""
    (tmp_path / "ids.txt").write_text("3\r\n7\r\n", encoding="utf-8-sig")
    (tmp_path / "classes.txt").write_text(CLASSES_TEXT)
    return FeatureSource(tmp_path / "features.h5", tmp_path / "ids.txt", tmp_path / "classes.txt")


@pytest.mark.parametrize(
    ("datasets", "expected"),
    [
        (
            {"7_features": FEATURES, "7_boxes": BOXES, "7_cls_prob": [[0.7, 0.1, 0.2], [0, 1, 0], [0, 0, 1]]},
            {"labels": LABELS},
        ),
        (
            {f"COCO_val2014_000000000007/{name}": values for name, values in GROUP_DATASETS.items()},
            {"labels": LABELS, "size": SIZE},
        ),
        ({"7": FEATURES.astype(np.float16)}, {"boxes": None}),
        (
            {
                "image_features": [OTHER_FEATURES, FEATURES],
                "image_bb": [BOXES, BOXES],
                "spatial_features": [SPATIAL_FEATURES, SPATIAL_FEATURES],
            },
            {"size": SIZE},
        ),
        (
            {
                "image_features": [OTHER_FEATURES[0], *FEATURES],
                "image_bb": [BOXES[0], *BOXES],
                "pos_boxes": [[0, 1], [1, 4]],
            },
            {},
        ),
    ],
    ids=["suffix", "group", "flat", "dense", "concatenated"],
)
def test_store_reads_layout(source, datasets, expected):
    write_datasets(source.path, datasets)
    assert_contains_reference_image(source, **expected)


def test_flat_layout_reads_boxes_from_separate_file(tmp_path):
    write_datasets(tmp_path / "feat007.h5", {"7": FEATURES})
    write_datasets(tmp_path / "bbox.h5", {"7": np.hstack([BOXES, np.ones((3, 2))])})
    assert_contains_reference_image(tmp_path)


def test_dense_layout_requires_one_id_per_image(source):
    write_datasets(source.path, {"image_features": [FEATURES]})
    with pytest.raises(ComproError, match="pass --ids"):
        FeatureStore(source.path)
    with pytest.raises(ComproError, match=r"has 2 ids \(2 unique\); expected 1"):
        FeatureStore(source)


def test_suffix_layout_requires_one_class_per_score_column(source):
    write_datasets(source.path, {"7_features": FEATURES, "7_cls_prob": np.ones((3, 1601))})
    with FeatureStore(source) as store, pytest.raises(RowError, match=r"1600 classes .* --classes lists 2"):
        store.read_image("7")
