import pytest

from compro_cli.errors import RowError
from compro_cli.tables.image_ids import ImageIdResolver, Shard, parse_numeric_id


@pytest.mark.parametrize(
    ("image_id", "stored_ids", "expected"),
    [
        ("37209", ["COCO_val2014_000000037209", "1"], "COCO_val2014_000000037209"),
        ("37209", ["37209.jpg"], "37209.jpg"),
        ("pets/cat.JPG", ["pets/cat"], "pets/cat"),
        ("0123", ["123", "0123"], "0123"),
        ("caf\u00e9", ["cafe\u0301"], "cafe\u0301"),
        ("123.0", ["123"], "123"),
        ("000120007", ["00012/000120007", "12/120007"], "00012/000120007"),
    ],
)
def test_resolve_id_matches_normalized_id(image_id, stored_ids, expected):
    assert ImageIdResolver(stored_ids, "features.h5").resolve_id(image_id) == expected
    assert all((image_id in Shard(index, 16)) == (expected in Shard(index, 16)) for index in range(16))


@pytest.mark.parametrize(("image_id", "message"), [("5", "is ambiguous"), ("6", "expected an id such as '05'")])
def test_resolve_id_rejects_ambiguous_or_unknown_id(image_id, message):
    with pytest.raises(RowError, match=message):
        ImageIdResolver(["05", "5.png"], "features.h5").resolve_id(image_id)


@pytest.mark.parametrize(
    ("image_id", "expected"),
    [("val2014/COCO_val2014_000000037209", 37209), ("val2017/000000000139.jpg", 139), ("video/0001", None), ("0", 0)],
)
def test_parse_numeric_id(image_id, expected):
    assert parse_numeric_id(image_id) == expected
