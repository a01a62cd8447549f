"""Validation of option values, below both the command and the Python API."""

from enum import StrEnum
from numbers import Integral
from typing import Any, TypeVar

from compro_cli.errors import OptionError

Choice = TypeVar("Choice", bound=StrEnum)


def parse_choice(name: str, value: Any, choices: type[Choice]) -> Choice:
    """Return the member of `choices` that equals `value`, or raise OptionError for the option `name`."""
    try:
        return choices(value)
    except ValueError:
        raise OptionError(f"{name} is {value!r}; expected one of {', '.join(choices)}") from None


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    """Raise OptionError for the option `name` unless `value` is an integer in the inclusive range."""
    if not isinstance(value, Integral) or int(value) < minimum or (maximum is not None and int(value) > maximum):
        expected = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise OptionError(f"{name} is {value!r}; expected an integer {expected}")
