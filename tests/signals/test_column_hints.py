import pytest

from compro_cli.signals.column_hints import find_intended_columns
from compro_cli.signals.registry import get_control_columns
from compro_cli.signals.results import OUTPUT_COLUMNS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Max Length", ["max_words", "max_chars"]),
        ("length", ["max_words", "length_level"]),
        ("bbox", ["boxes"]),
        ("objects", ["mention"]),
        ("mentions", ["mention"]),
        ("max_word", ["max_words"]),
        ("references", ["reference"]),
        ("captions", ["reference"]),
        ("Max Words", []),
        ("image_url", []),
        ("input_prefix", []),
        ("split", []),
    ],
)
def test_find_intended_columns_recognizes_synonyms_and_misspellings(name, expected):
    assert find_intended_columns(name, {*get_control_columns(), "reference"}) == expected


def test_find_intended_columns_ignores_output_columns_and_unknown_targets():
    names = [*OUTPUT_COLUMNS.names, "references"]
    assert [name for name in names if find_intended_columns(name, get_control_columns())] == []
