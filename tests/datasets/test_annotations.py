import json

import pytest

from compro_cli.datasets.annotations import AnnotationSource, ImageAnnotations, read_annotations
from compro_cli.errors import ComproError
from compro_cli.progress import JobStats


def read_coco(directory, annotations, encoding="utf-8", **overrides):
    dataset = {
        "annotations": [{"image_id": 7, "category_id": 3} | annotation for annotation in annotations],
        "images": [{"id": 7, "file_name": "a.jpg", "width": 40, "height": 30}, {"id": 8, "file_name": "absent.jpg"}],
        "categories": [{"id": 3, "name": "traffic_light"}],
    }
    path = directory / "instances.json"
    path.write_text(json.dumps(dataset | overrides), encoding)
    stats = JobStats()
    return read_annotations(AnnotationSource((path,)), ["a", "7", "8"], "images", stats), stats.error_count


def read_yolo(directory, text, classes_name="classes.txt", classes_text="background\nkite\n"):
    (directory / "a.txt").write_text(text)
    (directory / classes_name).write_text(classes_text)
    stats = JobStats()
    source = AnnotationSource((directory,), directory / classes_name)
    return read_annotations(source, ["a"], "images", stats)["a"], stats.error_count


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_read_coco_matches_by_file_name_and_clips_boxes(tmp_path, encoding):
    annotations = [{"bbox": [30, -1, 20, 11]}, {"bbox": [0, 0, 9, 9], "iscrowd": 1}, {"bbox": [5, 5, 0, 9]}]
    expected = ImageAnnotations((40, 30), [(30, 0, 40, 10)], ["traffic light"])
    assert read_coco(tmp_path, annotations, encoding) == ({"a": expected}, 0)


@pytest.mark.parametrize("convert_number", [str, float])
def test_read_coco_accepts_numbers_of_other_types(tmp_path, convert_number):
    numbers = {"image_id": 7, "category_id": 3, "iscrowd": 0}
    annotation = {key: convert_number(value) for key, value in numbers.items()}
    annotations_by_id, _ = read_coco(tmp_path, [annotation | {"bbox": list(map(convert_number, [1, 2, 3, 4]))}])
    assert annotations_by_id["a"].boxes == [(1, 2, 4, 6)]


@pytest.mark.parametrize(
    "annotation", [{}, {"bbox": [1, 2, 3]}, {"bbox": [9, 9, -2, 2]}, {"bbox": [0, 0, 9, 9], "category_id": 4}]
)
def test_read_coco_skips_invalid_annotation(tmp_path, annotation):
    annotations_by_id, error_count = read_coco(tmp_path, [annotation, {"bbox": [1, 2, 3, 4]}])
    assert annotations_by_id["a"].boxes == [(1, 2, 4, 6)]
    assert error_count == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"categories": []}, "`categories` or `images` is missing"),
        ({"images": [{"file_name": "a.jpg"}]}, "an entry has no key 'id'"),
        ({"images": [{"id": 7, "file_name": "a.jpg"}, {"id": 7, "file_name": "b.jpg"}]}, "two images have the id 7"),
        ({"images": [{"id": 7, "file_name": "b.jpg"}]}, "image 'b' is not in images"),
        ({"encoding": "utf-16"}, "save it as UTF-8"),
    ],
)
def test_read_coco_rejects_invalid_file(tmp_path, arguments, message):
    with pytest.raises(ComproError, match=message):
        read_coco(tmp_path, [], **arguments)


@pytest.mark.parametrize("line", ["1 0.3 0.5 0.2 0.4", "1.0\t0.3 0.5 0.2 0.4 0.9", "1 0.2 0.3 0.4 0.5 0.3 0.7"])
def test_read_yolo_reads_boxes_and_polygons(tmp_path, line):
    assert read_yolo(tmp_path, line) == (ImageAnnotations((1, 1), [(0.2, 0.3, 0.4, 0.7)], ["kite"]), 0)


@pytest.mark.parametrize("line", ["2 .5 .5 .2 .2", "-1 .5 .5 .2 .2", "1 50 50 20 20", "1 0,5 0,5 0,2 0,2", "1 .5 .5"])
def test_read_yolo_skips_invalid_line(tmp_path, line):
    annotations, error_count = read_yolo(tmp_path, f"{line}\n0 .5 .5 .2 .2")
    assert annotations.class_names == ["background"]
    assert error_count == 1


@pytest.mark.parametrize("text", ["names: [dog, 'no']", "names:\n  1: no\n  0: dog"])
def test_read_yolo_reads_class_names_from_yaml(tmp_path, text):
    annotations, _ = read_yolo(tmp_path, "1 .5 .5 .2 .2", "data.yaml", text)
    assert annotations.class_names == ["no"]
