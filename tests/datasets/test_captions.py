import json

import pytest

from compro_cli.datasets.captions import read_captions
from compro_cli.errors import ComproError
from compro_cli.progress import JobStats

CAPTIONS = ["A dog", "A café"]
COCO_DATASET = {
    "annotations": [{"image_id": 7, "caption": caption} for caption in CAPTIONS],
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}],
}
KARPATHY_IMAGE = {
    "filename": "a.jpg",
    "split": "restval",
    "sentences": [{"raw": "A dog", "tokens": ["a", "dog"]}, {"tokens": ["A", "café"]}],
}


@pytest.mark.parametrize(
    ("file_name", "text", "expected_split"),
    [
        ("coco.json", json.dumps(COCO_DATASET), None),
        ("karpathy.json", json.dumps({"images": [KARPATHY_IMAGE]}), "train"),
        ("array.json", json.dumps([{"image_id": "a", "reference": CAPTIONS, "caption": "A cat"}]), None),
        ("metadata.csv", "file_name,Text,split\na.jpg,A dog,Validation\na.jpg,A café,val\n", "val"),
        ("a.txt", "A dog\r\n\r\nA café\r\n", None),
    ],
)
def test_read_captions_reads_each_format(tmp_path, file_name, text, expected_split):
    (tmp_path / file_name).write_bytes(text.encode("utf-8-sig"))
    images = read_captions(tmp_path if file_name == "a.txt" else tmp_path / file_name, JobStats())
    assert [(image.name, image.captions, image.split) for image in images] == [("a", CAPTIONS, expected_split)]


def test_read_captions_skips_row_that_would_put_an_image_in_two_splits(tmp_path):
    (tmp_path / "captions.csv").write_text("image_id,caption,split\na,A dog,train\na,A cat,test\nb,,train\n")
    stats = JobStats()
    assert [image.captions for image in read_captions(tmp_path / "captions.csv", stats)] == [["A dog"]]
    assert stats.error_count == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": [{"id": 7}], "annotations": [{"image_id": 7, "bbox": []}]}, "an entry has no key 'caption'"),
        ({"a.jpg": "A dog"}, "has no captions"),
        ([{"image_id": "a", "description": "A dog"}], "expected one of reference, caption"),
    ],
)
def test_read_captions_rejects_file_without_captions(tmp_path, content, message):
    (tmp_path / "captions.json").write_text(json.dumps(content))
    with pytest.raises(ComproError, match=message):
        read_captions(tmp_path / "captions.json", JobStats())
