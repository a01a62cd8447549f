import pytest

from compro_cli.text.verbs import guess_verb_tense


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("is were", "be + v"),
        ("sits carry has", "v"),
        ("sitting flying", "v-ing"),
        ("parked sat worn", "v-ed"),
        ("bed speed building something table", None),
    ],
)
def test_guess_verb_tense(words, expected):
    assert set(map(guess_verb_tense, words.split())) == {expected}
