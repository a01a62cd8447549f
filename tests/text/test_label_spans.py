import pytest

from compro_cli.text.label_spans import find_label_spans


@pytest.mark.parametrize(
    ("label", "text", "expected"),
    [
        ("person", "A Woman and two boys", ["Woman", "boys"]),
        ("couch", "A cat on a sofa", ["sofa"]),
        ("sports ball", "A dog with a tennis ball", ["ball"]),
        ("sign", "A red stop sign", ["stop sign"]),
        ("hot dog", "A dog eats two hot-dogs", ["hot-dogs"]),
        ("dog", "A puppy eats a hot dog", ["puppy"]),
        ("dog", "It is hot, dogs swim", ["dogs"]),
        ("a young man", "A guy", ["guy"]),
        ("ocelot", "The ocelot's tail", ["ocelot"]),
        ("C++", "A C++ book about C", ["C++"]),
        ("herd", "A herd of cows", ["herd"]),
        ("man", "A person and a woman", []),
        ("dog", "An animal", []),
        ("person", "A couple of giraffes and a baby elephant", []),
        ("sports ball", "A baseball player with a baseball bat", []),
        ("orange", "An orange cat", []),
    ],
)
def test_find_label_spans_accepts_synonyms_and_hyponyms(label, text, expected):
    assert [text[start:end] for start, end in find_label_spans(text, label)] == expected
