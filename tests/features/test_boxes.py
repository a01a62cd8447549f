import pytest

from compro_cli.errors import RowError
from compro_cli.features.boxes import parse_box_sets


@pytest.mark.parametrize(
    ("box_format", "box"), [("xyxy", [10, 8, 40, 36]), ("xywh", [10, 8, 30, 28]), ("cxcywh", [25, 22, 30, 28])]
)
def test_parse_box_sets_converts_to_corners(box_format, box):
    assert parse_box_sets({"boxes": box}, box_format).sets[0].tolist() == [[10, 8, 40, 36]]


@pytest.mark.parametrize(
    ("box_format", "box", "message"),
    [
        ("xyxy", [60, 40, 20, 60], r"\[60, 40, 20, 60\].*--box-format is xywh"),
        ("xywh", [60, 40, 0, 60], "positive width and height"),
        ("xywh", [60, 40, 20], "x, y, width, height"),
        ("cxcywh", [0.9, 0.9, 0.4, 0.4], "normalized"),
    ],
)
def test_parse_box_sets_rejects_invalid_box(box_format, box, message):
    with pytest.raises(RowError, match=message):
        parse_box_sets({"boxes": box}, box_format)


@pytest.mark.parametrize("invalid_box", [[9, 9, 1, 1], [1, 2, 3], ["x" * 10_000] * 4])
def test_parse_box_sets_bounds_error_length(invalid_box):
    with pytest.raises(RowError) as error:
        parse_box_sets({"boxes": [[[0, 0, 5, 5]] * 10_000 + [invalid_box]]})
    assert len(str(error.value)) < 450
