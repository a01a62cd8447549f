"""Text constraints: the controls that the search enforces for any model, without a learned prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from compro_cli.errors import RowError
from compro_cli.signals.request import Controls, TextConstraints
from compro_cli.tables.cells import Row, get_cell, parse_integer_cell, parse_text_list_cell
from compro_cli.tables.messages import format_value
from compro_cli.text.names import count_leading_names, find_first_name
from compro_cli.text.words import FUNCTION_WORDS, MAX_WORDS, count_words, normalize_unicode

CONSTRAINT_COLUMNS = ("max_chars", "prefix", "banned_words")
MIN_CHARS_PER_WORD = 3  # Two letters and a space.
_MAX_CHARS_LIMIT = 100_000
_MAX_REQUIRED_BYTES = 280  # A token has at least one byte, so the prompt and the caption then fit GPT-2's context.


class RequiredText(NamedTuple):
    """The size of a prefix together with the names that it lacks."""

    word_count: int
    char_count: int  # With one space per phrase.

    def leaves_room(self, max_words: int, max_chars: int | None) -> bool:
        """Return whether one more word fits the limits."""
        return self.word_count < max_words and (
            max_chars is None or self.char_count - 1 + MIN_CHARS_PER_WORD <= max_chars
        )


def parse_text_constraints(row: Row) -> TextConstraints:
    prefix = get_cell(row, "prefix")
    if prefix is not None and not isinstance(prefix, str):
        raise RowError(f"prefix is {format_value(prefix)}; expected a string")
    # As in --banned-words, commas separate entries, so that the cell "dog, cat" bans both words.
    return TextConstraints(
        max_chars=parse_integer_cell(row, "max_chars", 1, _MAX_CHARS_LIMIT),
        prefix=prefix or "",
        banned_words=tuple(
            word.strip()
            for entry in parse_text_list_cell(row, "banned_words")
            for word in entry.split(",")
            if word.strip()
        ),
    )


def satisfies_wording(constraints: TextConstraints, caption: str) -> bool | None:
    """Return whether `caption` has the prefix and no banned word, or None if `constraints` has neither."""
    if not constraints.prefix and not constraints.banned_words:
        return None
    has_banned_word = find_first_name(normalize_unicode(caption), constraints.banned_words) is not None
    return caption.startswith(constraints.prefix) and not has_banned_word


def summarize_required_text(prefix: str, names: Sequence[str]) -> RequiredText:
    phrases = [prefix, *names[count_leading_names(prefix, names)[0] :]]
    return RequiredText(sum(map(count_words, phrases)), sum(len(phrase) + 1 for phrase in phrases if phrase))


def validate_constraints(controls: Controls) -> None:
    """Raise RowError, naming the conflict, if no caption can satisfy all of `controls`."""
    prefix = controls.text.prefix
    names = controls.required_names
    max_chars = controls.text.max_chars
    if not (prefix or names or max_chars):
        return
    for column, phrase in [("prefix", prefix), *(("mention", name) for name in names)]:
        banned_word = find_first_name(normalize_unicode(phrase), controls.text.banned_words)
        if banned_word:
            raise RowError(f"{column} has {format_value(phrase)}, but banned_words has {format_value(banned_word)}")
    subject = " and ".join(column for column, value in (("prefix", prefix), ("mention", names)) if value)
    byte_count = len(" ".join([prefix, *names]).strip().encode())
    if byte_count > _MAX_REQUIRED_BYTES:
        raise RowError(f"{subject}: {byte_count} bytes of text; the limit is {_MAX_REQUIRED_BYTES}")

    required = summarize_required_text(prefix, names)
    min_words = controls.length.min_words if controls.length else 1
    max_words = controls.length.max_words if controls.length else MAX_WORDS
    if required.word_count > max_words:
        raise RowError(f"{subject}: {required.word_count} words are required, but max_words is {max_words}")
    min_chars = required.char_count - 1 + MIN_CHARS_PER_WORD * max(0, min_words - required.word_count)
    if max_chars is not None and min_chars > max_chars:
        cause = f"min_words {min_words}" if min_words > required.word_count else ""
        raise RowError(
            f"{' with '.join(filter(None, [subject, cause]))}: at least {min_chars} characters are required, "
            f"but max_chars is {max_chars}"
        )
    ends_with_prefix = prefix and required == summarize_required_text(prefix, ())
    if (
        ends_with_prefix
        and prefix.split()[-1].lower() in FUNCTION_WORDS
        and not required.leaves_room(max_words, max_chars)
    ):
        raise RowError(
            f"prefix {format_value(prefix)} is not a whole phrase, and max_words or max_chars leaves no room to "
            "continue it"
        )
