import pytest

from compro_cli.text.names import compile_name_pattern, count_leading_names, find_first_name, list_number_forms

NUMBER_FORMS = """
    dog:dogs pony:ponies tie:ties toy:toys bus:buses vase:vases glass:glasses box:boxes bench:benches ski:skis
    tomato:tomatoes photo:photos woman:women human:humans person:people child:children knife:knives mouse:mice
"""


@pytest.mark.parametrize("forms", NUMBER_FORMS.split())
def test_list_number_forms_relates_singular_and_plural(forms):
    singular, plural = forms.split(":")
    assert list_number_forms(singular)[0] == singular
    assert plural in list_number_forms(singular)
    assert singular in list_number_forms(plural)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("dog", "Two DOGS run", "DOGS"),
        ("dogs", "The dog's ball", "dog"),
        ("dog", "A hot dog", "dog"),
        ("dog", "A hotdog and a dogma", None),
        ("tennis ball", "Two tennis  balls", "tennis  balls"),
        ("tennis ball", "A tennis racket and a ball", None),
        ("Eileen Collins", "A photo of eileen collins", "eileen collins"),
        ("cafe\u0301", "Two caf\u00e9s", "caf\u00e9s"),
        ("caf", "A caf\u00e9", None),
        ("R2-D2", "A toy R2-D2, on a shelf", "R2-D2"),
        ("C++", "A C++ book", "C++"),
        ("a.c", "The abc", None),
        ("I", "It is", None),
        ("a", "As big as that", None),
        ("its", "It sits", None),
    ],
)
def test_compile_name_pattern_matches_whole_words(name, text, expected):
    match = compile_name_pattern(name).search(text)
    assert (match and match[0]) == expected


@pytest.mark.parametrize(
    ("names", "offset", "expected"),
    [
        ([], 0, (0, 0)),
        (["dog", "cat"], 0, (2, 15)),
        (["cat", "dog"], 0, (1, 15)),
        (["dog", "dog"], 0, (1, 5)),
        (["dog"], 3, (0, 3)),
        (["bird", "dog"], 0, (0, 0)),
    ],
)
def test_count_leading_names_requires_order_and_separate_occurrences(names, offset, expected):
    assert count_leading_names("A dog and a cat", names, offset) == expected


@pytest.mark.parametrize(("names", "expected"), [(["bird", "cats", "dog"], "cats"), (["bird"], None), ([], None)])
def test_find_first_name_follows_order_of_names(names, expected):
    assert find_first_name("A dog and a cat", names) == expected
