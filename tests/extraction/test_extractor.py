import pytest
from PIL import Image

from compro_cli.errors import RowError
from compro_cli.extraction.extractor import run_extraction_tasks
from compro_cli.extraction.tasks import ExtractionTask
from compro_cli.features.store import FeatureStore
from compro_cli.signals.region_options import BoxFormat
from tests.cli import format_json_lines, run_cli


def create_tasks(directory, task_count):
    """Return {index: task} for images whose red value is their index."""
    tasks = {index: ExtractionTask(str(index), directory / f"{index}.png") for index in range(task_count)}
    for index, task in tasks.items():
        task.path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (index, 0, 0)).save(task.path)
    return tasks


def run_tasks(tasks):
    return dict(run_extraction_tasks(tasks, "auto", len(tasks)))


def extract_rows(directory, rows):
    """Return the features of one image for which `rows` request regions."""
    tasks = create_tasks(directory, 1)
    for row in rows:
        tasks[0].add_row(row, BoxFormat.XYXY)
    return run_tasks(tasks)[0]


@pytest.mark.parametrize(("device_type", "expected_sizes"), [("cpu", [1] * 33), ("cuda", [32, 32])])
def test_batches_have_constant_size(stub_models, tmp_path, device_type, expected_sizes):
    stub_models.device_type = device_type
    tasks = create_tasks(tmp_path, 34)
    tasks[5].path.write_text("not an image")
    results = run_tasks(tasks)
    assert isinstance(results.pop(5), RowError)
    assert list(map(len, stub_models.batches)) == expected_sizes
    assert [(image.image_id, image.features[0, 0]) for image in results.values()] == [
        (str(index), index) for index in range(34) if index != 5
    ]


def test_models_are_not_loaded_without_readable_image(stub_models, tmp_path):
    tasks = create_tasks(tmp_path, 1)
    tasks[0].path.write_text("not an image")
    assert "cannot be read as an image" in str(run_tasks(tasks)[0])
    assert stub_models.device_names == []


def test_regions_have_labels_and_origins(stub_models, tmp_path):
    stub_models.detected_labels = ["couch"]
    rows = [
        {"boxes": [[[0, 0, 4, 4]], [[2, 2, 6, 6]]], "mention": ["Rex", None]},
        {"boxes": [[[0, 0, 4, 4]]]},
        {"mention": ["Cafe\u0301", "sofas", "unicorn"]},
        {"regions": [[1]], "mention": ["ottoman"]},
    ]
    image = extract_rows(tmp_path, rows)
    assert list(zip(image.labels, image.origins, image.boxes.tolist(), strict=True)) == [
        ("image", "detected", [0, 0, 8, 8]),
        ("couch", "detected", [4, 4, 8, 8]),
        ("", "box", [0, 0, 4, 4]),
        ("Rex", "box", [0, 0, 4, 4]),
        ("", "box", [2, 2, 6, 6]),
        ("caf\u00e9", "located", [0, 0, 8, 4]),
    ]
    assert stub_models.queried_names == ["caf\u00e9", "unicorn"]


def test_name_is_located_despite_box_of_same_name_in_other_row(stub_models, tmp_path):
    image = extract_rows(tmp_path, [{"boxes": [[[0, 0, 4, 4]]], "mention": ["tree"]}, {"mention": ["tree"]}])
    assert image.origins == ["detected", "box", "located"]


def test_locator_is_not_loaded_for_detected_names(stub_models, tmp_path):
    stub_models.detected_labels = ["cat"]
    assert extract_rows(tmp_path, [{"mention": ["kitten"]}]).labels == ["image", "cat"]
    assert stub_models.locator_load_count == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"mention": [3]}, "expected strings"),
        ({"mention": ["\ud800"]}, "expected Unicode text"),
        ({"boxes": [[[0, 0, 4, 4]]], "mention": ["a", "b"]}, "2 names for 1 region sets"),
    ],
)
def test_add_row_rejects_invalid_names(tmp_path, row, message):
    with pytest.raises(RowError, match=message):
        extract_rows(tmp_path, [row])


def test_too_many_located_regions_are_an_image_error(stub_models, tmp_path):
    error = extract_rows(tmp_path, [{"mention": [f"name{index}"]} for index in range(1000)])
    assert "1001 regions; the maximum is 1000" in str(error)


def test_extract_applies_box_format_and_warns_about_misnamed_column(stub_models, tmp_path):
    create_tasks(tmp_path, 1)
    table_path = tmp_path / "controls.jsonl"
    table_path.write_text(format_json_lines([{"image_id": "0", "boxes": [[[2, 2, 4, 4]]], "objects": ["tree"]}]))
    result = run_cli("extract", tmp_path, "-o", tmp_path / "feats.h5", "--boxes", table_path, "--box-format", "xywh")
    assert "did you mean mention?" in result.stderr
    with FeatureStore(tmp_path / "feats.h5") as store:
        assert store.read_image("0").boxes[1].tolist() == [2, 2, 6, 6]
    run_cli("extract", tmp_path, "-o", tmp_path / "feats.h5", "--overwrite")


def test_extract_resumes_only_with_same_image_ids(stub_models, tmp_path, monkeypatch):
    create_tasks(tmp_path / "images" / "cats", 2)
    arguments = ["extract", tmp_path / "images", "-o", tmp_path / "feats.h5"]
    with monkeypatch.context() as patch:
        patch.setattr("compro_cli.jobs.extract.write_features", None)
        with pytest.raises(TypeError):
            run_cli(*arguments)
    renamed_directory = (tmp_path / "images" / "cats").rename(tmp_path / "images" / "dogs")
    assert "had other images" in run_cli(*arguments, status=1).stderr
    renamed_directory.rename(tmp_path / "images" / "cats")
    assert "resuming: 2 images" in run_cli(*arguments).stderr
    assert stub_models.batches == [[0], [1]]
