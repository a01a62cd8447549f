import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from compro_cli.extraction import aligner
from compro_cli.features.boxes import compute_box_iou
from compro_cli.jobs import align
from tests.cli import format_json_lines, run_cli

SPLITS = ("train", "val", "test")
IMAGE_COUNT = 12
LEFT_BOX = [0, 0, 20, 30]
RIGHT_BOX = [20, 0, 40, 30]


class FixedLocator:
    """Predicts the left and the right half of every image, with the scores that a test needs."""

    def __init__(self):
        self.scores_by_name = {"woman": [0.1, 0.5], "man": [0.1, 0.2], "tree": [0.05, 0.04], "trees": [0.05, 0.04]}
        self.call_count = 0
        self.interrupted_call = None

    def score_boxes(self, image, names):
        self.call_count += 1
        if self.call_count == self.interrupted_call:
            raise KeyboardInterrupt
        scores = [self.scores_by_name.get(name, [0.01, 0.01]) for name in names]
        return np.float32([[0, 0, 0.5, 1], [0.5, 0, 1, 1]]), np.float32(scores)


@pytest.fixture
def locator(monkeypatch):
    fixed_locator = FixedLocator()
    monkeypatch.setattr(aligner, "NameLocator", lambda device_name, thread_count: fixed_locator)
    monkeypatch.setattr(align, "count_usable_cores", lambda: 1)
    return fixed_locator


@pytest.fixture
def image_directory(tmp_path):
    """Images with caption sidecars."""
    directory = tmp_path / "images"
    directory.mkdir()
    for index in range(IMAGE_COUNT):
        Image.new("RGB", (40, 30)).save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text(f"A tree by {index} kites\nA kite")
    return directory


def read_tables(directory):
    return {
        split: sorted(pq.read_table(directory / f"{split}.parquet").to_pylist(), key=json.dumps) for split in SPLITS
    }


@pytest.mark.parametrize(
    ("caption", "expected_boxes"),
    [
        ("A woman and a man", {"A woman": [RIGHT_BOX], "a man": [LEFT_BOX]}),
        ("Two people with a kite", {"Two people": [LEFT_BOX, RIGHT_BOX]}),
        ("A kite in a tree, by some trees.", {"a tree": [LEFT_BOX], "some trees": [LEFT_BOX, RIGHT_BOX]}),
        ("An animal", {}),
    ],
)
def test_align_prefers_annotated_boxes(tmp_path, image_directory, locator, caption, expected_boxes):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "0.txt").write_text("1 .5 .5 .2 .2\n0 .25 .5 .5 1\n0 .75 .5 .5 1\n0 .5 .5 .01 .01")
    (tmp_path / "names.txt").write_text("person\ncat")
    options = ["--annotations", tmp_path / "labels", "--classes", tmp_path / "names.txt", "-o", tmp_path / "tables"]
    run_cli("align", image_directory, "-", *options, rows=[{"image_id": 0, "caption": caption}])
    (row,) = read_tables(tmp_path / "tables")["train"]
    assert (row["reference"], row["image_size"]) == (caption, [40, 30])
    phrases = [caption[start:end] for start, end in row["spans"]]
    assert dict(zip(phrases, row["boxes"], strict=True)) == expected_boxes
    assert row["labels"] == [phrase.split()[-1] for phrase in phrases]


def test_align_holds_out_whole_images(tmp_path, image_directory, locator):
    run_cli("align", image_directory, image_directory, "-o", tmp_path / "tables")
    tables = read_tables(tmp_path / "tables")
    assert [len(rows) for rows in tables.values()] == [20, 2, 2]
    assert [len({row["image_id"] for row in rows}) for rows in tables.values()] == [10, 1, 1]


def test_align_shards_form_the_unsharded_tables(tmp_path, image_directory, locator):
    arguments = ["align", image_directory, image_directory, "-o"]
    run_cli(*arguments, tmp_path / "expected")
    for shard in ("0/2", "1/2"):
        run_cli(*arguments, tmp_path / "tables", "--shard", shard)
    assert read_tables(tmp_path / "tables") == read_tables(tmp_path / "expected")
    assert locator.call_count == 2 * IMAGE_COUNT
    assert "not from a run with 3 shards" in run_cli(*arguments, tmp_path / "tables", "--shard", "0/3", status=1).stderr


def test_align_resumes_only_with_the_same_captions(tmp_path, image_directory, locator):
    arguments = ["align", image_directory, image_directory, "-o"]
    locator.interrupted_call = 5
    run_cli(*arguments, tmp_path / "tables", status=130)
    assert not list((tmp_path / "tables").glob("*.parquet"))
    sidecar_text = (image_directory / "0.txt").read_text()
    (image_directory / "0.txt").write_text("A man")
    assert "had other captions" in run_cli(*arguments, tmp_path / "tables", status=1).stderr
    (image_directory / "0.txt").write_text(sidecar_text)
    earlier_call_count = locator.call_count
    run_cli(*arguments, tmp_path / "tables")
    assert locator.call_count - earlier_call_count == IMAGE_COUNT - 4
    run_cli(*arguments, tmp_path / "expected")
    assert read_tables(tmp_path / "tables") == read_tables(tmp_path / "expected")
    assert "pass --overwrite" in run_cli(*arguments, tmp_path / "tables", status=1).stderr


def test_align_reports_missing_and_unreadable_images(tmp_path, image_directory, locator):
    (image_directory / "1.png").write_text("not an image")
    rows = [{"image_id": image_id, "caption": "A tree", "split": "test"} for image_id in (0, 1, 99)]
    result = run_cli("align", image_directory, "-", "-o", tmp_path / "tables", rows=rows, status=3)
    assert "wrote 0 train, 0 val, 1 test rows" in result.stderr
    assert "2 errors" in result.stderr


@pytest.mark.slow
def test_align_locates_phrase_with_the_detector(tmp_path, demo_image_directory, demo_images):
    (tmp_path / "captions.jsonl").write_text(format_json_lines([{"image_id": "photographer", "text": "A man"}]))
    run_cli("align", demo_image_directory, tmp_path / "captions.jsonl", "-o", tmp_path)
    ((boxes,),) = (row["boxes"] for row in read_tables(tmp_path)["train"])
    image = demo_images["photographer"]
    assert compute_box_iou(np.array(boxes), image.boxes)[0, image.labels.index("person")] > 0.5
