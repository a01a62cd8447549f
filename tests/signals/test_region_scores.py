import pytest

from compro_cli.signals.region_scores import measure_region_compliance


@pytest.mark.parametrize(
    ("caption", "names", "labels", "expected_named", "expected_if_ordered", "expected_if_unordered"),
    [
        ("A dog with balls", ["dog", "ball"], ["", ""], [True, True], True, True),
        ("A ball and a dog", ["dog", "ball"], ["", ""], [True, True], False, True),
        ("A brown dog", ["elephant"], ["dog"], [False], False, False),
        ("A puppy", ["dog"], ["dog"], [False], False, False),
        ("A puppy", [""], ["dog"], [True], True, True),
        ("Two dogs", ["dog", "dog"], ["", ""], [True, False], False, False),
        ("A dog and a dog", ["dog", "dog"], ["", ""], [True, True], True, True),
        ("A hot dog and a dog", ["dog", "hot dog"], ["", ""], [True, True], False, True),
        ("A hot dog", ["hot dog", "dog"], ["", ""], [True, False], False, False),
        ("A man and a woman", ["", ""], ["person", "man"], [True, True], False, True),
        ("A man", ["", "man"], ["person", ""], [False, True], False, False),
        ("A cafe\u0301", ["", "caf\u00e9"], ["", ""], [None, True], True, True),
        ("An image", ["", ""], ["image", ""], [None, None], None, None),
    ],
)
def test_measure_region_compliance_judges_text(
    caption, names, labels, expected_named, expected_if_ordered, expected_if_unordered
):
    assert measure_region_compliance(caption, names, labels, True) == (expected_named, expected_if_ordered)
    assert measure_region_compliance(caption, names, labels, False) == (expected_named, expected_if_unordered)
