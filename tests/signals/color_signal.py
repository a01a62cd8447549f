"""Registers a fourth signal, whether the caption names a color, and runs `compro` commands with a one-layer GPT-2.

Usage: `python -m tests.signals.color_signal CACHE_DIRECTORY COMMANDS`, where COMMANDS is a JSON list of argument
lists. It prints the standard output of each command.
"""

import json
import sys
from pathlib import Path

import pytest

from compro_cli.signals.base import CategoricalSignal
from compro_cli.signals.registry import SIGNALS


class ColorSignal(CategoricalSignal):
    name = "color"
    values = ("named", "unnamed")

    def classify_caption(self, caption):
        return "named" if {"black", "brown", "orange", "red", "white"} & set(caption.lower().split()) else "unnamed"


if __name__ == "__main__":
    SIGNALS[ColorSignal.name] = ColorSignal

    # Some modules read the registry when they are imported.
    from tests.cli import run_cli
    from tests.conftest import truncate_gpt2

    truncate_gpt2(pytest.MonkeyPatch(), Path(sys.argv[1]))
    for arguments in json.loads(sys.argv[2]):
        print(run_cli(*arguments).stdout, end="")
