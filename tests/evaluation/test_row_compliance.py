import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compro_cli.evaluation.row_compliance import ComplianceChecker
from compro_cli.features.image_features import ImageFeatures
from compro_cli.signals.base import SignalContext
from compro_cli.signals.compliance import CHECK_COLUMNS, SCORE_COLUMNS, measure_compliance
from compro_cli.signals.region_options import RegionOptions
from compro_cli.signals.registry import SIGNALS, create_signals, parse_controls

CONTEXT = SignalContext(region_options=RegionOptions(missing_mention="skip"))
IMAGE = ImageFeatures("park", np.zeros((4, 8), np.float32), labels=["image", "dog", "person", ""])
WORDS = st.sampled_from(["dog", "puppy", "man", "cat"])


def measure_row(row):
    return ComplianceChecker(CONTEXT.length_ranges, SIGNALS).measure_row(row, row["caption"], row.keys())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"mention": ["elephant"], "regions_named": [True], "regions_ok": True}, False),
        ({"regions": [1], "labels": ["dog"], "regions_named": [False], "regions_ok": False}, True),
        ({"regions": [1], "regions_named": "[false]", "regions_ok": "false"}, False),
        ({"regions": [1, 2], "mention": ["cat", None], "regions_named": [True, True], "regions_ok": True}, False),
        ({"regions": [1]}, None),
        ({"regions_ok": False}, False),
        ({"mention": ["elephant", "puppy"], "region_order": [1]}, True),
        ({"mention": ["elephant"], "region_order": None}, None),
    ],
)
def test_measure_row_uses_stored_result_only_for_stored_labels(cells, expected):
    scores = measure_row({"caption": "A puppy", **cells})
    assert (scores["regions_ok"], scores["compliant"]) == (expected, expected is not False)


def test_measure_row_ignores_constraint_columns_of_version_0_2():
    assert measure_row({"caption": "A dog", "finish_reason": "stop", "prefix": 7})["compliant"] is True


@st.composite
def generate_rows(draw):
    set_count = draw(st.integers(1, 3))

    def generate_lists(elements):
        return st.lists(elements, min_size=set_count, max_size=set_count)

    indexed_sets = st.fixed_dictionaries(
        {"regions": generate_lists(st.integers(0, 3))}, optional={"mention": generate_lists(WORDS | st.none())}
    )
    optional_cells = {
        "labels": generate_lists(WORDS),
        "ordered": st.booleans(),
        "max_words": st.integers(1, 4),
        "max_chars": st.integers(5, 15),
        "banned_words": WORDS,
    }
    row = draw(st.fixed_dictionaries({"caption": st.lists(WORDS, min_size=1).map(" ".join)}, optional=optional_cells))
    return row | draw(indexed_sets | st.fixed_dictionaries({"mention": generate_lists(WORDS)}))


@given(generate_rows())
def test_measure_row_equals_result_of_caption_job(row):
    signals = create_signals(SIGNALS, CONTEXT)
    controls = parse_controls(row, IMAGE, signals)
    expected = dict.fromkeys(SCORE_COLUMNS) | measure_compliance(row["caption"], controls, signals)
    actual = measure_row(row | expected)
    for column in (*CHECK_COLUMNS, "regions_named", "compliant"):
        assert actual.get(column) == expected[column], column
