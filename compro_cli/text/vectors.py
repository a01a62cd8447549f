"""Word vectors, which measure the similarity of a caption's nouns to region labels or to a reference's nouns."""

from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from compro_cli.assets import WORD_VECTORS
from compro_cli.errors import ComproError

_MIN_PREFIX_LENGTH = 4
_MAX_PREFIX_LENGTH = 40


class WordVectors:
    def __init__(self, words: list[str], vectors: np.ndarray) -> None:
        """`vectors` has shape (word_count, vector_dim), with one row for each of `words`."""
        self._index_by_word = {word: index for index, word in enumerate(words)}
        self._vectors = vectors

    @classmethod
    @cache
    def load_packaged(cls) -> Self:
        """Load the default vectors: GPT-2 base's embeddings of whole lowercase words, reduced by PCA."""
        with np.load(WORD_VECTORS) as arrays:
            return cls(arrays["words"].tobytes().decode().split(), arrays["vectors"])

    @classmethod
    def from_glove(cls, path: Path) -> Self:
        """Load the vectors of the GloVe text file at `path`."""
        words = []
        vectors = []
        try:
            with path.open(encoding="utf-8-sig") as lines:
                for line in filter(str.strip, lines):
                    word, *components = line.rstrip().split(" ")
                    words.append(word)
                    vectors.append(np.array(components, np.float32))
            return cls(words, np.stack(vectors))
        except ValueError as error:
            raise ComproError(
                f"--word-vectors {path} is not a GloVe file; expected a word and its vector on each line: {error}"
            ) from error

    def compute_similarities(self, row_words: list[str], column_words: list[str]) -> np.ndarray:
        """Return the cosine similarities of `row_words` to `column_words`, as a matrix.

        Identical words have similarity 1. Otherwise, a word without a vector has similarity 0.
        """
        cosines = self._get_unit_vectors(row_words) @ self._get_unit_vectors(column_words).T
        is_identical = np.equal.outer(np.array(row_words, str), np.array(column_words, str))
        return np.where(is_identical, 1.0, cosines.clip(-1, 1))

    def _get_unit_vectors(self, words: list[str]) -> np.ndarray:
        vectors = np.zeros((len(words), self._vectors.shape[1]), np.float32)
        for position, word in enumerate(words):
            vector_index = self._find_vector_index(word)
            if vector_index is not None:
                vectors[position] = self._vectors[vector_index]
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def _find_vector_index(self, word: str) -> int | None:
        """Look up `word`, then the part after its last hyphen ("t-shirt"), then its prefixes ("skateboarder")."""
        max_length = min(len(word) - 1, _MAX_PREFIX_LENGTH)
        prefixes = (word[:length] for length in range(max_length, _MIN_PREFIX_LENGTH - 1, -1))
        for candidate in (word, word.rpartition("-")[2], *prefixes):
            if candidate in self._index_by_word:
                return self._index_by_word[candidate]
        return None
