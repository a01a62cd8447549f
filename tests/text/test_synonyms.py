import pytest

from compro_cli.text.synonyms import find_labels_for_name, list_label_terms
from compro_cli.text.taxonomy import SYNSETS


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("Chairs", ["chair", "bench", "chair"], [0, 2]),
        ("ski", ["skis"], [0]),
        ("people", ["dog", "person"], [1]),
        ("traffic light", ["Traffic_Light"], [0]),
        ("cafe\u0301", ["caf\u00e9"], [0]),
        ("sofa", ["couch"], [0]),
        ("couch", ["sofa"], [0]),
        ("ball", ["sports ball"], [0]),
        ("sign", ["stop sign"], [0]),
        ("kittens", ["dog", "cat"], [1]),
        ("tennis player", ["tennis racket", "person"], [1]),
        ("black and white dog", ["dog"], [0]),
        ("herd of cattle", ["cow"], [0]),
        ("cup of coffee", ["cup"], [0]),
        ("animal", ["dog", "car", "cat"], [0, 2]),
        ("woman", ["person", "woman"], [1]),
        ("bear", ["teddy bear", "bear"], [1]),
        ("dog", ["hot dog"], []),
        ("puppy", ["hot dog"], []),
        ("big hot dogs", ["dog"], []),
        ("teddy bear", ["bear"], []),
        ("polar bear", ["teddy bear"], []),
        ("street sign", ["stop sign"], []),
        ("dvd player", ["person"], []),
        ("train station", ["train"], []),
        ("woman", ["man"], []),
        ("elephant and dog", ["dog"], []),
        ("elephant, dog", ["dog"], []),
        ("-", [""], []),
    ],
)
def test_find_labels_for_name_returns_closest_labels(name, labels, expected):
    assert find_labels_for_name(name, labels) == expected


def test_taxonomy_has_no_cycle_and_no_long_term():
    for synset in SYNSETS:
        for term in synset.synonyms | synset.hyponyms:
            assert term in list_label_terms(term)
            assert len(term.split()) <= 2
