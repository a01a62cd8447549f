from decimal import Decimal
from uuid import UUID

import pytest

from compro_cli.errors import RowError
from compro_cli.tables.cells import (
    parse_boolean_cell,
    parse_image_id,
    parse_integer,
    parse_list_cell,
    parse_text_list_cell,
)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Decimal(2**53 + 1), "9007199254740993"),
        (Decimal("7.00"), "7"),
        (2**64, "18446744073709551616"),
        (7.0, "7"),
        ("NA", "NA"),
        (" a", " a"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    ],
)
def test_parse_image_id_is_exact(value, expected):
    assert parse_image_id({"image_id": value}) == expected


@pytest.mark.parametrize("value", [float(2**53 + 1), 1.5, True, [1], " "])
def test_parse_image_id_rejects_inexact_value(value):
    with pytest.raises(RowError, match="image_id"):
        parse_image_id({"image_id": value})


@pytest.mark.parametrize("value", ["1e999999999", "1e-999999999", "inf", "sNaN", "3.0000000000000000001", None])
def test_parse_integer_rejects_non_integer(value):
    with pytest.raises(RowError, match="expected an integer"):
        parse_integer(value, "max_words")


@pytest.mark.parametrize("parse_cell", [parse_boolean_cell, parse_list_cell, parse_text_list_cell])
def test_cell_error_has_bounded_length(parse_cell):
    value = [[["x" * 1000] * 100] * 10] if parse_cell is parse_text_list_cell else "[" + "1, " * 100_000
    with pytest.raises(RowError, match=r"^column is .*\.\.\.") as error:
        parse_cell({"column": value}, "column")
    assert len(str(error.value)) < 400
