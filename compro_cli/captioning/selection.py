"""Selects a row's captions among its finished beams."""

from collections.abc import Sequence
from typing import NamedTuple

from compro_cli.engine.beam_search import Hypothesis
from compro_cli.signals.base import CategoricalSignal
from compro_cli.signals.constraints import satisfies_wording
from compro_cli.signals.request import Controls
from compro_cli.text.names import count_leading_names

_MAX_CLASSIFIED_PER_CAPTION = 24  # Tagging is slow, and lower-ranked beams are rarely fluent.


class Selection(NamedTuple):
    hypotheses: list[Hypothesis]  # Best first.
    is_satisfied: bool  # False if there are too few, or if one misses a control.


def select_hypotheses(
    hypotheses: list[Hypothesis],
    controls: Controls,
    signals: Sequence[CategoricalSignal],
    caption_count: int,
    requires_names: bool,
) -> Selection:
    """Return up to `caption_count` distinct ones of `hypotheses`, which are best first, preferring compliant ones.

    One that violates a text constraint is never returned, nor is one that lacks a name if `requires_names`.
    """
    names = controls.required_names
    max_chars = controls.text.max_chars
    compliant: dict[str, Hypothesis] = {}
    fallbacks: dict[str, Hypothesis] = {}
    for hypothesis in hypotheses:
        text = hypothesis.text
        if text in compliant or text in fallbacks:
            continue
        if (max_chars is not None and len(text) > max_chars) or satisfies_wording(controls.text, text) is False:
            continue
        has_names = count_leading_names(text, names)[0] == len(names)
        if requires_names and not has_names:
            continue
        if has_names and all(_has_requested_class(signal, controls, text) for signal in signals):
            compliant[text] = hypothesis
        else:
            fallbacks[text] = hypothesis
        if len(compliant) == caption_count or len(fallbacks) == _MAX_CLASSIFIED_PER_CAPTION * caption_count:
            break
    return Selection([*compliant.values(), *fallbacks.values()][:caption_count], len(compliant) == caption_count)


def _has_requested_class(signal: CategoricalSignal, controls: Controls, caption: str) -> bool:
    requested = signal.get_control(controls)
    return requested is None or signal.classify_caption(caption) == requested
