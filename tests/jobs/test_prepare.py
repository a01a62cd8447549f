import json

import pyarrow.parquet as pq
import pytest

from tests.cli import run_cli

FLICKR_SENTENCES = """\
[/EN#1/people A baker] is holding [/EN#2/other two loaves] , near [/EN#0/notvisual it] in [/EN#3/scene a shop] .
[/EN#3/scene A shop] at night .

[/EN#1/people/other The baker 's] " fresh " [/EN#2/other bread]
"""
OBJECT_TEMPLATE = "<object>{}<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
FLICKR_ANNOTATION = (
    "<annotation><size><width>500</width><height>400</height></size>"
    + OBJECT_TEMPLATE.format("<name>1</name>", 1, 1, 100, 400)
    + OBJECT_TEMPLATE.format("<name>2</name>", 11, 21, 30, 40)
    + OBJECT_TEMPLATE.format("<name>9</name><name>2</name>", 31, 21, 50, 40)
    + "<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object></annotation>"
)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "tables"


@pytest.fixture
def flickr_directory(tmp_path):
    directory = tmp_path / "flickr30k_entities"
    text_by_path = {
        "Sentences/007.txt": FLICKR_SENTENCES,
        "Annotations/007.xml": FLICKR_ANNOTATION,
        "train.txt": "007\r\n",
        "val.txt": "007\n\n",
        "test.txt": "",
    }
    for relative_path, text in text_by_path.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text(text)
    return directory


def build_coco_annotation(split, *word_labels):
    detections = {"man": [[4, [0, 0, 9, 9]]], "kites": [[1, [2, 2, 5, 5]], [7, [6, 2, 8, 5]]]}
    return {"det_sequences": word_labels, "noun_chunks": [], "detections": detections, "split": split}


@pytest.fixture
def coco_path(tmp_path):
    annotations = {
        "12": {
            "a man 's two kites in the wind": build_coco_annotation(
                "train", "man", "man", None, "kites", "kites", None, "_", "_"
            ),
        },
        "34": {
            "kites in wind": build_coco_annotation("val", "kites", None, "_"),
            "a man": build_coco_annotation("val", "man", "man"),
        },
    }
    path = tmp_path / "coco_entities_release.json"
    path.write_text(json.dumps(annotations))
    return path


def test_prepare_flickr_writes_one_table_per_split(flickr_directory, output_directory):
    run_cli("prepare", "flickr30k-entities", flickr_directory, "-o", output_directory)
    first_row, second_row = pq.read_table(output_directory / "train.parquet").to_pylist()
    assert first_row == {
        "image_id": "007",
        "boxes": [[[0, 0, 100, 400]], [[10, 20, 30, 40], [30, 20, 50, 40]]],
        "image_size": [500, 400],
        "labels": ["baker", "loaves"],
        "length_level": 2,
        "tense": "be + v",
        "reference": "A baker is holding two loaves, near it in a shop.",
        "spans": [[0, 7], [19, 29]],
    }
    assert second_row["reference"] == 'The baker\'s "fresh" bread'
    assert [second_row["reference"][start:end] for start, end in second_row["spans"]] == ["The baker's", "bread"]
    assert pq.read_table(output_directory / "test.parquet").num_rows == 0


def test_prepare_requires_overwrite_for_existing_tables(flickr_directory, output_directory):
    arguments = ["prepare", "flickr30k-entities", flickr_directory, "-o", output_directory]
    run_cli(*arguments)
    assert "--overwrite" in run_cli(*arguments, status=1).stderr
    run_cli(*arguments, "--overwrite")


@pytest.mark.parametrize("relative_path", ["Annotations/007.xml", "Sentences/007.txt", "val.txt"])
@pytest.mark.parametrize(
    "corrupt_file", [lambda path: path.unlink(), lambda path: path.write_bytes(b"<\xff")], ids=["missing", "invalid"]
)
def test_prepare_flickr_writes_nothing_for_corrupt_dataset(
    tmp_path, flickr_directory, output_directory, relative_path, corrupt_file
):
    corrupt_file(flickr_directory / relative_path)
    result = run_cli("prepare", "flickr30k-entities", flickr_directory, "-o", output_directory, status=1)
    assert relative_path in result.stderr
    assert list(tmp_path.iterdir()) == [flickr_directory]


def test_prepare_flickr_uses_karpathy_split(tmp_path, flickr_directory, output_directory):
    split_path = tmp_path / "dataset_flickr30k.json"
    split_path.write_text('{"images": [{"filename": "007.jpg", "split": "test"}]}')
    result = run_cli("prepare", "flickr30k-entities", flickr_directory, "-o", output_directory, "--split", split_path)
    assert "0 train, 0 val, 2 test" in result.stderr


def test_prepare_coco_keeps_undetected_phrases_only_in_train(coco_path, output_directory):
    run_cli("prepare", "coco-entities", coco_path, "-o", output_directory)
    assert pq.read_table(output_directory / "train.parquet").to_pylist() == [
        {
            "image_id": "12",
            "regions": [[4], [1, 7]],
            "labels": ["man", "kites"],
            "length_level": 1,
            "tense": "no v",
            "reference": "a man's two kites in the wind",
            "spans": [[0, 5], [8, 17]],
        }
    ]
    assert pq.read_table(output_directory / "val.parquet")["reference"].to_pylist() == ["a man"]


def test_prepare_coco_writes_nothing_for_truncated_file(coco_path, output_directory):
    coco_path.write_text(coco_path.read_text()[:-30])
    result = run_cli("prepare", "coco-entities", coco_path, "-o", output_directory, status=1)
    assert "is not COCO Entities" in result.stderr
    assert not output_directory.exists()
