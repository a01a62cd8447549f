import pytest

from compro_cli.text.object_phrases import find_object_phrases


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A picture of a big hot dog", [("a big hot dog", "hot dog", False)]),
        (
            "Two people in front of a toilet seat.",
            [("Two people", "people", True), ("a toilet seat", "toilet seat", False)],
        ),
        ("A herd of sheep at night", [("sheep", "sheep", True)]),
        ("A couple with a couple of red kites", [("A couple", "couple", True), ("red kites", "kites", True)]),
        ("", []),
    ],
)
def test_find_object_phrases(caption, expected):
    phrases = find_object_phrases(caption)
    assert [(caption[phrase.start : phrase.end], phrase.name, phrase.is_plural) for phrase in phrases] == expected
