"""The reward of REINFORCE. Worker processes run this module, so it must not import torch."""

from typing import NamedTuple

from compro_cli.formats.manifests import ModelConfig
from compro_cli.metrics.ngram import CiderScorer
from compro_cli.metrics.nouns import compute_needleman_wunsch, compute_noun_agreement
from compro_cli.metrics.tokenizer import tokenize_caption
from compro_cli.signals.registry import create_structure_signals
from compro_cli.signals.request import Controls
from compro_cli.text.names import count_leading_names
from compro_cli.text.vectors import WordVectors
from compro_cli.training.config import TrainingConfig


class SampleGroup(NamedTuple):
    """The captions that were sampled for one row, with that row's controls and reference."""

    captions: list[str]
    controls: Controls
    reference: str


class RewardFunction:
    """CIDEr-D, plus weighted NW, plus a weight for each structure control, and the names, if complied with.

    The captions in `corpus` determine CIDEr-D's document frequencies.
    """

    def __init__(self, model_config: ModelConfig, training_config: TrainingConfig, corpus: list[str]) -> None:
        self._config = training_config
        self._cider_scorer = CiderScorer([tokenize_caption(caption)] for caption in corpus)
        self._structure_signals = create_structure_signals(model_config.length_levels.ranges, model_config.signals)

    def compute_rewards(self, groups: list[SampleGroup]) -> list[list[float]]:
        """Return the reward of each caption of each of `groups`."""
        return [[self._compute_reward(caption, group) for caption in group.captions] for group in groups]

    def _compute_reward(self, caption: str, group: SampleGroup) -> float:
        cider_score = self._cider_scorer.score_caption(tokenize_caption(caption), [tokenize_caption(group.reference)])
        word_vectors = WordVectors.load_packaged()
        nw_score = compute_noun_agreement(compute_needleman_wunsch, caption, [group.reference], word_vectors)
        return (
            cider_score
            + self._config.nw_reward_weight * nw_score
            + self._config.compliance_reward_weight * self._count_satisfied_controls(caption, group)
        )

    def _count_satisfied_controls(self, caption: str, group: SampleGroup) -> int:
        names = group.controls.required_names
        satisfied_count = int(bool(names) and count_leading_names(caption, names)[0] == len(names))
        for signal in self._structure_signals:
            scores = signal.score_caption(signal.get_control(group.controls), caption)
            satisfied_count += bool(scores.get(signal.compliance_column))
        return satisfied_count
