"""The tense signal: the form of the caption's verb."""

from compro_cli.signals.base import CategoricalSignal
from compro_cli.text.tagging import TENSES, classify_tense


class TenseSignal(CategoricalSignal):
    name = "tense"
    metric = "tp"
    values = TENSES

    def classify_caption(self, caption: str) -> str:
        return classify_tense(caption)
