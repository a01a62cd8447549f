import pytest

from compro_cli.metrics.tokenizer import tokenize_caption


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ('The dog\u2019s T-shirt isn\'t "red".', "the dog 's t-shirt is n't red"),
        ("1,000 people (or more) on Main St. cannot go", "1,000 people -lrb- or more -rrb- on main st. can not go"),
        ("A bench.A sign for W. Vliet St., no. 2!! Wow!", "a bench.a sign for w. vliet st. no. 2 !! wow"),
        ("AT&T and m&m at -5 in it., then", "at&t and m & m at -5 in it. then"),
        ("a dog 's -lrb- ball", "a dog 's -lrb- ball"),
    ],
)
def test_tokenize_caption_follows_penn_treebank_conventions(caption, expected):
    assert " ".join(tokenize_caption(caption)) == expected
