import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compro_cli.errors import RowError
from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.signals.base import SignalContext
from compro_cli.signals.length import LengthSignal
from compro_cli.signals.regions import RegionSignal
from compro_cli.signals.registry import SIGNALS, create_signals, get_control_columns, parse_controls
from compro_cli.signals.request import Controls, LengthControl

CONTEXT = SignalContext(has_sorter=False)
IMAGE = ImageFeatures(
    "park",
    np.zeros((5, 8), np.float32),
    np.float32([[0, 0, 200, 100], [0, 0, 50, 50], [100, 0, 150, 50], [60, 60, 80, 80], [160, 60, 200, 100]]),
    np.float32([200, 100]),
    ["image", "dog", "dog", "sports ball", ""],
)


def parse_row(**row):
    return parse_controls(row, IMAGE, create_signals(SIGNALS, CONTEXT))


@pytest.mark.parametrize(
    ("row", "sets"),
    [
        ({"regions": [[2, 0], [1]]}, [[2, 0], [1]]),
        ({"regions": [[1], [1]]}, [[1], [1]]),
        ({"regions": [1, 2.0]}, [[1], [2]]),
        ({"regions": "[[3], [1, 2]]"}, [[3], [1, 2]]),
        ({"regions": 0}, [[0]]),
        ({"boxes": [[[61, 61, 80, 80]], [[0, 0, 48, 50], [100, 0, 150, 52]]]}, [[3], [1, 2]]),
        ({"boxes": [[30, 30, 40, 40]], "image_size": [100, 50]}, [[3]]),
        ({"boxes": [0.3, 0.6, 0.4, 0.8], "image_size": [1, 1]}, [[3]]),
        ({"mention": ["Ball", "dog"]}, [[3], [1, 2]]),
        ({"mention": ["dog", "ball", "dog"]}, [[1], [3], [2]]),
        ({"mention": "dog", "regions": [], "ordered": False}, [[1, 2]]),
    ],
)
def test_parse_controls_resolves_region_sets(row, sets):
    assert parse_row(**row).regions.sets == sets


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"length_level": 2.0}, LengthControl(9, 11, 1)),
        ({"length_level": "4"}, LengthControl(15, 25, 3)),
        ({"max_words": 8}, LengthControl(1, 8, 0, has_min_words=False)),
        ({"max_words": 3, "min_words": 0}, LengthControl(1, 3, 0, has_min_words=False)),
        ({"min_words": 12, "max_words": 13}, LengthControl(12, 13, 2)),
        ({"min_words": 9}, LengthControl(9, 60, 1)),
        ({"min_words": 40, "max_words": 60}, LengthControl(40, 60, 3)),
    ],
)
def test_parse_controls_resolves_word_ranges(row, expected):
    assert parse_row(**row) == Controls(length=expected)


@pytest.mark.parametrize(("cell", "tense"), [(" V-ING ", "v-ing"), ("be+v", "be + v"), ("No V", "no v"), ("v", "v")])
def test_parse_controls_normalizes_tense(cell, tense):
    assert parse_row(tense=cell) == Controls(categorical={"tense": tense})


def test_parse_controls_ignores_blank_cells():
    assert parse_row(min_words="NaN", tense="NA", regions="null") == Controls()
    assert (
        parse_row(regions=[], boxes=None, mention=" ", length_level=float("nan"), max_words="", tense=float("nan"))
        == Controls()
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"regions": [[1], []]}, "empty set"),
        ({"regions": [[-1]]}, "index -1; image_id 'park' has regions 0 to 4"),
        ({"regions": [[5]]}, "regions has index 5"),
        ({"regions": [[2.5]]}, "2.5; expected an integer"),
        ({"regions": "[1, 2"}, "write lists as JSON"),
        ({"regions": [1] * 21}, "21 region sets; the limit is 20"),
        ({"regions": [1], "labels": ["a", "b"]}, "2 names for 1"),
        ({"regions": [1], "boxes": [0, 0, 50, 50]}, "only one of regions and boxes"),
        ({"regions": [1, 2], "ordered": "FALSE"}, "no sorting network"),
        ({"boxes": [[[300, 300, 400, 400]]]}, "overlaps no region"),
        ({"boxes": [[[0.1, 0.1, 0.5, 0.5]]]}, "normalized"),
        ({"boxes": [[[60, 60, 20, 20]]]}, "not width and height"),
        ({"boxes": [[[1, 2, 3]]]}, "x1, y1, x2, y2"),
        ({"mention": ["cat"]}, "its labels are: dog, sports ball"),
        ({"mention": ["ball", "ball"]}, "mentioned 2 times"),
        ({"length_level": 5}, "from 1 to 4"),
        ({"max_words": 61}, "from 1 to 60"),
        ({"max_words": True}, "expected an integer"),
        ({"min_words": 9, "max_words": 8}, "above max_words"),
        ({"length_level": 1, "max_words": 8}, "not both"),
        ({"tense": "future"}, "'future'; expected one of 'no v'"),
    ],
)
def test_parse_controls_rejects_invalid_rows(row, message):
    with pytest.raises(RowError, match=message):
        parse_row(**row)


CELLS = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.integers() | st.floats() | st.text(max_size=4),
    lambda cells: st.lists(cells, max_size=4) | st.dictionaries(st.text(max_size=1), cells, max_size=1),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(sorted(get_control_columns())), CELLS, max_size=3))
def test_parse_controls_accepts_or_rejects_any_row(row):
    try:
        controls = parse_row(**row)
    except RowError as error:
        assert str(error)
    else:
        assert all(0 <= region < 5 for regions in controls.region_sets for region in regions)
        assert controls.length is None or 1 <= controls.length.min_words <= controls.length.max_words <= 60


@pytest.mark.parametrize(
    ("levels", "word_count", "level"), [("flickr", 9, 2), ("coco", 9, 1), ("flickr", 25, 4), ("coco", 26, None)]
)
def test_length_signal_infers_level(levels, word_count, level):
    assert LengthSignal(SignalContext(LENGTH_LEVELS[levels].ranges)).infer_control("word " * word_count + ".") == {
        "length_level": level
    }


def test_region_scores_distinguish_order_from_content():
    control = parse_row(mention=["dog", "ball"]).regions
    ordered, reordered = (
        RegionSignal(CONTEXT).score_caption(control, text) for text in ("A dog with a ball", "A ball near a dog")
    )
    assert ordered["region_nw"] == ordered["region_iou"] == reordered["region_iou"] == 1
    assert reordered["region_nw"] < 0.3


def test_region_scores_omit_unlabelled_sets():
    assert "region_nw" not in RegionSignal(CONTEXT).score_caption(parse_row(regions=[1, 4]).regions, "A dog")
