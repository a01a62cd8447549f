import pytest
from hypothesis import given
from hypothesis import strategies as st

from compro_cli.text.words import count_words, detokenize_text, get_head_word


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", 0), ("a t-shirt", 2), ("the dog's 1,000 toys", 4), ("salt & pepper .", 2), (" a\tb\nc ", 3), ("café _", 1)],
)
def test_count_words_ignores_punctuation(text, expected):
    assert count_words(text) == expected


@given(st.text())
def test_count_words_matches_reference_implementation(text):
    assert count_words(text) == sum(any(map(str.isalnum, token)) for token in text.split())


@pytest.mark.parametrize(
    ("tokenized_text", "expected"),
    [
        ("the dog 's ball , red .", "the dog's ball, red."),
        ("he does n't see the girls ' kite", "he doesn't see the girls' kite"),
        ('a sign ( red ) says " No entry " here', 'a sign (red) says "No entry" here'),
        ("number # 5 has a .22 rifle", "number #5 has a .22 rifle"),
    ],
)
def test_detokenize_text_removes_tokenizer_spaces(tokenized_text, expected):
    assert detokenize_text(tokenized_text, []) == (expected, [])


def test_detokenize_text_shifts_spans():
    text, spans = detokenize_text("a cat 's toy , a ball .", [(0, 12), (15, 21)])
    assert [text[start:end] for start, end in spans] == ["a cat's toy", "a ball"]


@pytest.mark.parametrize(("phrase", "expected"), [("A red T-shirt", "t-shirt"), ("the baker's", "baker"), ("犬", "犬")])
def test_get_head_word_returns_last_word(phrase, expected):
    assert get_head_word(phrase) == expected
