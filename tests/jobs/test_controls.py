import json

import numpy as np
import pytest

from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import write_features
from compro_cli.jobs.demo import DEMO_FEATURES_PATH
from tests.cli import parse_json_lines, run_cli

LONG_NAME = "very long name of seven words here"


def sample_controls(seed):
    return parse_json_lines(run_cli("controls", DEMO_FEATURES_PATH, "--per-image", 2, "--seed", seed).stdout)


def test_controls_are_determined_by_seed():
    rows = sample_controls(seed=1)
    assert sample_controls(seed=1) == rows
    assert sample_controls(seed=2) != rows


def test_controls_are_valid_caption_input(demo_images, one_layer_bundle):
    rows = sample_controls(seed=1)
    assert [row["image_id"] for row in rows] == sorted(2 * list(demo_images))
    captions = parse_json_lines(
        run_cli("caption", DEMO_FEATURES_PATH, "-", "--model", one_layer_bundle, rows=rows).stdout
    )
    assert [caption["length_ok"] for caption in captions] == [True] * len(rows)


def test_controls_warns_when_per_image_exceeds_distinct_controls():
    image_count = 4
    tense_count = 5
    result = run_cli("controls", DEMO_FEATURES_PATH, "--per-image", 9, "--signals", "tense")
    assert len(result.stdout.splitlines()) == image_count * tense_count
    assert f"{image_count} images have fewer distinct controls than --per-image 9" in result.stderr


def test_controls_rejects_invalid_device():
    result = run_cli("controls", DEMO_FEATURES_PATH, "--device", "gpu", status=2)
    assert "'gpu'" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("origins", "expected_indices"),
    [(["box", "detected", "located", "detected"], {1, 3}), (["box"] * 4, {0, 1, 2, 3})],
)
def test_controls_sample_detected_regions_if_there_are_any(tmp_path, origins, expected_indices):
    boxes = np.float32([[index, 0, index + 1, 1] for index in range(4)])
    write_features(tmp_path / "feats.h5", [ImageFeatures("a", boxes, boxes, origins=origins)], None)
    rows = parse_json_lines(run_cli("controls", tmp_path / "feats.h5", "--per-image", 20).stdout)
    assert {index for row in rows for (index,) in row["regions"]} == expected_indices


@pytest.fixture
def annotated_images(tmp_path):
    """The arguments for two empty image files with COCO annotations, of which only a.jpg has objects."""
    for file_name in ("a.jpg", "b.jpg"):
        (tmp_path / file_name).touch()
    objects = [(1, [0, 0, 10, 30]), (1, [20, 0, 20, 30]), (1, [0, 0, 2, 2]), (2, [5, 5, 9, 9])]
    dataset = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 40, "height": 30}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": 1, "name": "ocelot"}, {"id": 2, "name": LONG_NAME}],
        "annotations": [{"image_id": 1, "category_id": category, "bbox": box} for category, box in objects],
    }
    (tmp_path / "instances.json").write_text(json.dumps(dataset))
    return [tmp_path, "--annotations", tmp_path / "instances.json"]


def test_controls_sample_one_set_per_annotated_class(annotated_images):
    result = run_cli("controls", *annotated_images, "--per-image", 20)
    rows = parse_json_lines(result.stdout)
    assert "1 images have no annotated object, and so no rows: ['b']" in result.stderr
    assert len({(row["length_level"], row["tense"]) for row in rows}) == len(rows) == 20
    expected_boxes = {"ocelot": [[20, 0, 40, 30], [0, 0, 10, 30]], LONG_NAME: [[5, 5, 14, 14]]}
    for row in rows:
        assert (row["image_id"], row["image_size"]) == ("a", [40, 30])
        assert row["boxes"] == [expected_boxes[name] for name in dict.fromkeys(row["mention"])]
    assert min(row["length_level"] for row in rows if LONG_NAME in row["mention"]) > 1


def test_controls_never_replace_annotations(annotated_images):
    result = run_cli("controls", *annotated_images, "-o", annotated_images[-1], "--overwrite", status=1)
    assert "is an input of this job" in result.stderr
