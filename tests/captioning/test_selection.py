from dataclasses import replace

import pytest

from compro_cli.captioning.selection import select_hypotheses
from compro_cli.engine.beam_search import Hypothesis
from compro_cli.signals.base import SignalContext
from compro_cli.signals.request import Controls, RegionControl, TextConstraints
from compro_cli.signals.tense import TenseSignal

TEXTS = ["A dog with a ball", "A dog with a ball", "A dog is running", "A puppy is sleeping", "A red dog"]
DOG = Controls(RegionControl([[0]], names=["dog"]))


@pytest.mark.parametrize(
    ("controls", "caption_count", "expected_indices", "is_satisfied"),
    [
        (Controls(), 2, [0, 2], True),
        (Controls(categorical={"tense": "be + v"}), 1, [2], True),
        (Controls(categorical={"tense": "v-ed"}), 1, [0], False),
        (replace(DOG, categorical={"tense": "be + v"}), 2, [2, 0], False),
        (Controls(text=TextConstraints(max_chars=9)), 2, [4], False),
        (Controls(text=TextConstraints(banned_words=("dogs",))), 1, [3], True),
        (Controls(RegionControl([[0]], labels=["puppy"])), 1, [0], True),
    ],
)
def test_select_hypotheses(controls, caption_count, expected_indices, is_satisfied):
    hypotheses = [Hypothesis(text, -index, -index, False, None) for index, text in enumerate(TEXTS)]
    selection = select_hypotheses(hypotheses, controls, [TenseSignal(SignalContext())], caption_count, True)
    assert selection == ([hypotheses[index] for index in expected_indices], is_satisfied)
