"""Measure how often `classify_tense` agrees with the tense derived from Penn Treebank tags.

    python tests/benchmarks/tense.py tags.txt --skip 2500

Each line of the file is one caption, in the format `word/TAG word/TAG`.
"""

from collections import Counter
from pathlib import Path

import typer

from compro_cli.text.tagging import classify_tense
from compro_cli.text.words import detokenize_text

FINITE_BE_FORMS = {"am", "is", "are", "was", "were", "'s", "'re", "'m"}
PENN_TAGS_BY_TENSE = {"v": {"VBZ", "VBP"}, "v-ing": {"VBG"}, "v-ed": {"VBD", "VBN"}}


def derive_penn_tense(tagged_words):
    if any(word.lower() in FINITE_BE_FORMS and tag.startswith("VB") for word, tag in tagged_words):
        return "be + v"
    tags = {tag for _, tag in tagged_words}
    return next((tense for tense, tense_tags in PENN_TAGS_BY_TENSE.items() if tags & tense_tags), "no v")


def measure_agreement(tags_path: Path, skip: int = 0):
    """Print the agreement and the confusion counts for TAGS_PATH, excluding its first --skip lines."""
    confusion_counts = Counter()
    for line in tags_path.read_text().splitlines()[skip:]:
        tagged_words = [token.rsplit("/", 1) for token in line.split()]
        caption, _ = detokenize_text(" ".join(word for word, _ in tagged_words), [])
        confusion_counts[derive_penn_tense(tagged_words), classify_tense(caption)] += 1
    match_count = sum(count for (expected, actual), count in confusion_counts.items() if expected == actual)
    caption_count = confusion_counts.total()
    print(f"{match_count / caption_count:.1%} of {caption_count} agree")
    for (expected, actual), count in confusion_counts.most_common():
        print(f"{count:5} Penn {expected}, compro {actual}")


if __name__ == "__main__":
    typer.run(measure_agreement)
