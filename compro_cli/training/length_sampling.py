"""Samples word-count bounds that a caption satisfies, in each of the forms that users request."""

from random import Random

from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.text.words import MAX_WORDS

# The first two are keys of LENGTH_LEVELS.
_WEIGHT_BY_FORM = {"flickr": 20, "coco": 12, "exact": 8, "maximum": 10, "minimum": 5, "range": 10}
_LONG_CAPTION_MIN_WORDS = 15


def sample_length_bounds(word_count: int, max_bound: int, rng: Random) -> dict[str, int]:
    """Return the `min_words` cell, the `max_words` cell or both, for a model whose `length_bound` is `max_bound`."""
    max_bound = min(max_bound, MAX_WORDS)
    if word_count >= max_bound:
        return {"min_words": rng.randint(min(_LONG_CAPTION_MIN_WORDS, max_bound), max_bound)}
    (form,) = rng.choices(list(_WEIGHT_BY_FORM), list(_WEIGHT_BY_FORM.values()))
    match form:
        case "maximum":
            low, high = 1, word_count + rng.randint(0, 6)
        case "minimum":
            low, high = word_count - rng.randint(0, 4), MAX_WORDS
        case "range":
            low, high = word_count - rng.randint(0, 3), word_count + rng.randint(0, 3)
        case _:
            ranges = LENGTH_LEVELS[form].ranges if form in LENGTH_LEVELS else ()
            low, high = next(((low, high) for low, high in ranges if low <= word_count <= high), (word_count,) * 2)
    return {"min_words": max(low, 1), "max_words": min(high, MAX_WORDS)}
