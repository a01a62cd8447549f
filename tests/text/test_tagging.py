import pytest

from compro_cli.text.tagging import classify_tense, extract_nouns, tag_tokens


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A kite is rising", "be + v"),
        ("He's running", "be + v"),
        ("Two kites were red.", "be + v"),
        ("A kite rises, trailing a ribbon", "v"),
        ("Two men practice", "v"),
        ("A dog in a vest jumps over a log", "v"),
        ("Two dogs run through the snow", "v"),
        ("A boy and a girl play on a swing", "v"),
        ("A man and a woman stand on a bridge overlooking a lake", "v"),
        ("A boy in green jumps over a fence", "v"),
        ("A girl in blue jeans runs", "v"),
        ("A cook wearing an apron talks to a guest", "v"),
        ("A teenager skateboards near a wall", "v"),
        ("A man and a woman at a fruit stand", "no v"),
        ("A dozen roses in a vase", "no v"),
        ("A boy on a roller coaster", "no v"),
        ("Girls in a school play", "no v"),
        ("Kids on water slides", "no v"),
        ("A pair of wrist watches", "no v"),
        ("A man in red skis", "no v"),
        ("Fans in the stands during a match", "no v"),
        ("Woman standing", "v-ing"),
        ("A boy dressed in blue flying a kite", "v-ing"),
        ("A boy dressed in blue", "v-ed"),
        ("A red kite", "no v"),
        ("The dog's toy on a brick building", "no v"),
        ("A smiling girl on a swing", "no v"),
        ("", "no v"),
    ],
)
def test_classify_tense_identifies_main_verb_form(caption, expected):
    assert classify_tense(caption) == expected


def test_extract_nouns_keeps_last_word_of_compound():
    assert extract_nouns("A dog's tennis ball lies in the tall grass") == ["dog", "ball", "grass"]


def test_extract_nouns_accepts_empty_caption():
    assert extract_nouns("") == []


def test_tag_tokens_tags_long_word_by_its_suffix():
    word = "x" * 100_000 + "ing"  # Without truncation, this exceeds the test's timeout.
    assert [token for token, _ in tag_tokens(f"a {word}")] == ["a", word]
