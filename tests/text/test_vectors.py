import pytest

from compro_cli.errors import ComproError
from compro_cli.text.vectors import WordVectors


def test_packaged_vectors_rank_related_words_higher():
    related, unrelated = WordVectors.load_packaged().compute_similarities(["dog"], ["puppy", "table"])[0]
    assert related > 0.5 > unrelated


def test_compute_similarities_matches_unknown_word_only_to_itself():
    assert WordVectors.load_packaged().compute_similarities(["dog", "zzxq"], ["zzxq"]).tolist() == [[0], [1]]


def test_from_glove_reads_vectors(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("cat 1 0\ndog 3 4\n")
    assert WordVectors.from_glove(path).compute_similarities(["cat"], ["dog"]) == pytest.approx(0.6)


def test_from_glove_rejects_unequal_dimensions(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("cat 1 0\ndog 3\n")
    with pytest.raises(ComproError, match="not a GloVe file"):
        WordVectors.from_glove(path)
