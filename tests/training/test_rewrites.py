import pytest

from compro_cli.training.dataset import Example
from compro_cli.training.rewrites import (
    convert_to_past_tense,
    extract_fragment,
    move_phrase_to_front,
    rewrite_example,
    truncate_caption,
)
from tests.training.runs import parse_segments


@pytest.mark.parametrize(
    ("marked_caption", "expected"),
    [
        ("|A dog| carries a stick", parse_segments("|A dog| carried a stick")),
        ("|A dog| sits and watches", parse_segments("|A dog| sat and watched")),
        ("|A dog| is running", None),
    ],
)
def test_convert_to_past_tense(marked_caption, expected):
    assert convert_to_past_tense(parse_segments(marked_caption)) == expected


@pytest.mark.parametrize(
    ("rewrite", "marked_caption", "expected_caption", "expected_order"),
    [
        (
            move_phrase_to_front,
            "|A fox| naps under |a tree| by |a pond|.",
            "Under a tree by a pond, a fox naps",
            [1, 2, 0],
        ),
        (move_phrase_to_front, "|A cook| in |an apron| stirs |a pot|.", "In an apron, a cook stirs a pot", [1, 0, 2]),
        (move_phrase_to_front, "|A cook| is holding |a ladle| proudly.", "A ladle held by a cook", [1, 0]),
        (move_phrase_to_front, "Two |cooks| taste |the soup|.", "The soup and two cooks", [1, 0]),
        (extract_fragment, "|A fox| drops |a hen| in |the yard| again.", "A hen in the yard", [1, 2]),
        (truncate_caption, "|A fox| drops |a hen|.", "A fox", [0]),
        (truncate_caption, "|A pile| of |leaves| burns.", "A pile of leaves burns", [0, 1]),
    ],
)
def test_rewrite_example_reorders_phrases_and_sets(rewrite, marked_caption, expected_caption, expected_order):
    example = rewrite_example(Example(None, [[0], [1], [2]], parse_segments(marked_caption)), rewrite, 1)
    assert example.caption == expected_caption
    assert example.region_sets == [[set_index] for set_index in expected_order]
