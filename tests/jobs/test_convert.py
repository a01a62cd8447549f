import json
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest

from compro_cli.features.store import FeatureStore
from compro_cli.jobs.convert import ConvertJob, run_convert_job
from tests.cli import run_cli
from tests.features.reference_image import (
    BOXES,
    CLASS_IDS,
    CLASSES_TEXT,
    FEATURES,
    LABELS,
    SIZE,
    assert_contains_reference_image,
)


def format_tsv_line(*cells):
    fields = [b64encode(cell).decode() if isinstance(cell, np.ndarray) else str(cell) for cell in cells]
    return "\t".join(fields) + "\r\n"


def test_convert_skips_invalid_lines_of_bottom_up_tsv(tmp_path):
    valid_line = format_tsv_line(7, 40, 30, 3, BOXES, FEATURES)
    truncated_line = format_tsv_line(8, 40, 30, 3, BOXES, FEATURES)[:-9] + "\n"
    (tmp_path / "features.tsv").write_text("".join([truncated_line, valid_line, "9\t40\n", "\n", valid_line]))
    result = run_cli("convert", tmp_path / "features.tsv", "-o", tmp_path / "features.h5", status=3)
    assert "line 1: the features column cannot be decoded" in result.stderr
    assert "line 3: found 2 columns" in result.stderr
    assert "image 7 is duplicated" in result.stderr
    assert_contains_reference_image(tmp_path / "features.h5", SIZE)


def test_convert_reads_height_before_width_in_lxmert_tsv(tmp_path):
    job = ConvertJob(tmp_path / "features.tsv", tmp_path / "features.h5", tmp_path / "classes.txt")
    scores = np.ones(3, np.float32)
    job.source_path.write_text(format_tsv_line(7, 30, 40, CLASS_IDS, scores, CLASS_IDS, scores, 3, BOXES, FEATURES))
    job.classes_path.write_text(CLASSES_TEXT)
    run_convert_job(job)
    assert_contains_reference_image(job.output_path, SIZE, LABELS)


@pytest.mark.parametrize("is_quoted", [False, True])
def test_convert_separates_geometry_from_vinvl_features(tmp_path, is_quoted):
    job = ConvertJob(tmp_path / "feature.tsv", tmp_path / "features.h5")
    boxes = BOXES / np.float32(2 * SIZE)
    values = np.hstack([FEATURES, boxes, boxes[:, 2:] - boxes[:, :2]])
    cell = json.dumps({"num_boxes": 3, "features": b64encode(values).decode()})
    job.source_path.write_text(format_tsv_line(7, '"' + cell.replace('"', '""') + '"' if is_quoted else cell))
    run_convert_job(job)
    assert_contains_reference_image(job.output_path, [1, 1], boxes=boxes)


def test_convert_skips_invalid_lines_of_vinvl_predictions(tmp_path):
    job = ConvertJob(tmp_path / "predictions.tsv", tmp_path / "features.h5")
    objects = [
        {"rect": box.tolist(), "class": label, "feature": b64encode(feature).decode()}
        for box, label, feature in zip(BOXES, LABELS, FEATURES, strict=True)
    ]
    invalid_cells = ['{"objects": []}', '{"objects": [{"rect": [0, 0, 1, 1]}]}', '{"objects": [', '{"features": 1}']
    lines = [format_tsv_line(8, cell) for cell in invalid_cells]
    job.source_path.write_text("".join(lines) + format_tsv_line(7, json.dumps({"objects": objects})))
    assert run_convert_job(job).error_count == len(invalid_cells)
    assert_contains_reference_image(job.output_path, labels=LABELS)


@pytest.mark.parametrize("arrays", [{"x": FEATURES.T, "bbox": BOXES}, {"x": FEATURES, "boxes": BOXES}])
def test_convert_reads_numpy_files_without_unpickling(tmp_path, arrays):
    job = ConvertJob(tmp_path / "source", tmp_path / "features.h5")
    job.source_path.mkdir()
    np.savez(job.source_path / "7.npz", **arrays, image_w=40, image_h=30, info={"pickled": True})
    np.save(job.source_path / "8.npy", np.array({"x": FEATURES}))
    stats = run_convert_job(job)
    assert stats.success_count == 1
    assert stats.error_count == 1
    assert_contains_reference_image(job.output_path, SIZE)


def test_convert_resumes_after_interrupt(tmp_path, monkeypatch):
    image_count = 40
    job = ConvertJob(tmp_path / "source", tmp_path / "features.h5")
    feature_directory = job.source_path / "cocobu_att"
    box_directory = job.source_path / "cocobu_box"
    feature_directory.mkdir(parents=True)
    box_directory.mkdir()
    for image_id in range(image_count):
        np.savez(feature_directory / f"{image_id}.npz", feat=FEATURES)
        np.save(box_directory / f"{image_id}.npy", BOXES)
    original_load = np.load
    loaded_names = []

    def load_with_interrupt(file):
        loaded_names.append(Path(file.name).name)
        # The journal's first transaction precedes this image.
        if loaded_names[-1] == "35.npz" and loaded_names.count("35.npz") == 1:
            raise KeyboardInterrupt
        return original_load(file)

    monkeypatch.setattr(np, "load", load_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_convert_job(job)
    assert not job.output_path.exists()
    assert run_convert_job(job).success_count == image_count
    assert loaded_names.count("31.npz") == 1
    assert_contains_reference_image(job.output_path)


def test_convert_skips_lines_with_another_feature_dimension(tmp_path):
    lines = [
        format_tsv_line(5, 40, 30, 2, BOXES[:2], FEATURES),
        format_tsv_line(6, 40, 30, 3, BOXES, FEATURES),
        format_tsv_line(7, 40, 30, 3, BOXES, FEATURES),
        format_tsv_line(8, 40, 30, 3, BOXES, FEATURES.ravel()[:15]),
    ]
    (tmp_path / "features.tsv").write_text("".join(lines))
    result = run_cli("convert", tmp_path / "features.tsv", "-o", tmp_path / "features.h5", status=3)
    assert "line 1: image 5 has features of shape (2, 12); expected dimension 8" in result.stderr
    assert "line 4: image 8 has features of shape (3, 5)" in result.stderr
    with FeatureStore(tmp_path / "features.h5") as store:
        assert store.image_ids == ["6", "7"]


def test_convert_uses_column_order_of_tsv_header(tmp_path):
    job = ConvertJob(tmp_path / "features.tsv", tmp_path / "features.h5")
    header = format_tsv_line("image_id", "image_h", "image_w", "num_boxes", "boxes", "features")
    job.source_path.write_text(header + format_tsv_line('"7"', 30, 40, 3, BOXES, FEATURES))
    run_convert_job(job)
    assert_contains_reference_image(job.output_path, SIZE)


@pytest.mark.parametrize(
    ("arrays", "expected_labels"),
    [
        ({"cls_prob": np.eye(3)[CLASS_IDS + 1]}, LABELS),
        ({"objects_id": CLASS_IDS}, LABELS),
        ({"objects_id": {"pickled": True}}, None),
        ({}, None),
    ],
)
def test_convert_reads_classes_from_npz(tmp_path, caplog, arrays, expected_labels):
    job = ConvertJob(tmp_path / "7.npz", tmp_path / "features.h5", tmp_path / "classes.txt")
    np.savez(job.source_path, x=FEATURES, bbox=BOXES, **arrays)
    job.classes_path.write_text(CLASSES_TEXT)
    run_convert_job(job)
    assert_contains_reference_image(job.output_path, labels=expected_labels)
    assert ("had no effect on 1 images" in caplog.text) == (expected_labels is None)


def test_convert_pairs_symlinked_self_critical_directories(tmp_path):
    job = ConvertJob(tmp_path / "source", tmp_path / "features.h5")
    job.source_path.mkdir()
    for array_kind in ("att", "box"):
        (tmp_path / array_kind).mkdir()
        (job.source_path / f"cocotest_bu_{array_kind}").symlink_to(tmp_path / array_kind)
    np.savez(tmp_path / "att" / "7.npz", z=FEATURES)
    np.save(tmp_path / "box" / "7.npy", BOXES)
    assert run_convert_job(job).error_count == 0
    assert_contains_reference_image(job.output_path)
