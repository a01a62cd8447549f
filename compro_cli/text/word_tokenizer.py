"""Encodes words as GPT-2 tokens."""

from tokenizers import Tokenizer

_MAX_CACHED_TEXTS = 1 << 17


class WordTokenizer:
    """Encodes text with a leading space, so that a word's tokens do not depend on its position in the caption."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._token_ids_by_text: dict[str, list[int]] = {}

    def encode_words(self, text: str) -> list[int]:
        token_ids = self._token_ids_by_text.get(text)
        if token_ids is None:
            # Encode special tokens as plain text. Pickling resets this flag, so the constructor cannot set it.
            self._tokenizer.encode_special_tokens = True
            token_ids = self._tokenizer.encode(f" {text}").ids
            if len(self._token_ids_by_text) < _MAX_CACHED_TEXTS:
                self._token_ids_by_text[text] = token_ids
        return token_ids
