import pytest

from compro_cli.datasets.image_names import derive_image_name, match_image_names
from compro_cli.errors import RowError


@pytest.mark.parametrize(
    ("file_name", "stored_ids", "expected"),
    [
        ("a.v2.jpg", ["a", "a.v2"], "a.v2"),
        ("COCO_val2014_000000000042.jpg", ["4", "42"], "42"),
        ("a.jpg", ["train/a", "train/b"], "train/a"),
        ("a.jpg", ["train/a", "a"], "a"),
        ("C:\\data\\train\\a.jpg", ["a", "train/a"], "train/a"),
        ("./a.jpg", ["train/a"], "train/a"),
        ("a.jpg", ["train/a", "val/a"], None),
        ("train/a.jpg", ["val/a"], None),
    ],
)
def test_match_image_names_ignores_only_unambiguous_directories(file_name, stored_ids, expected):
    (match,) = match_image_names([derive_image_name(file_name)], stored_ids, "images").values()
    assert (None if isinstance(match, RowError) else match) == expected


def test_match_image_names_rejects_names_in_two_directories_for_one_image():
    matches = match_image_names(["train/a", "val/a", "train/b", "b"], ["a", "b"], "images")
    assert [name for name, match in matches.items() if not isinstance(match, RowError)] == ["b"]
