"""Collates examples into batches of similar length. Worker processes run this module, so it must not import torch."""

import pickle
from random import Random
from typing import NamedTuple

from compro_cli.formats.manifests import ModelConfig
from compro_cli.signals.registry import create_structure_signals
from compro_cli.training.augmentation import ExampleAugmenter
from compro_cli.training.batches import Batch, BatchBuilder
from compro_cli.training.config import MethodName, TrainingConfig
from compro_cli.training.dataset import build_request
from compro_cli.training.name_sampling import NameLexicon


class Bucket(NamedTuple):
    """The examples of several consecutive batches."""

    # Pickling an example for every epoch would take longer than the rest of the training process's work on it.
    pickled_examples: list[bytes]
    step: int | None  # That of the first batch. It seeds the augmentation, which None disables, for validation.


class TrainingCollator:
    def __init__(
        self,
        model_config: ModelConfig,
        training_config: TrainingConfig,
        batch_builder: BatchBuilder,
        lexicon: NameLexicon,
    ) -> None:
        self._config = training_config
        self._batch_builder = batch_builder
        self._structure_signals = create_structure_signals(model_config.length_levels.ranges, model_config.signals)
        self._augmenter = ExampleAugmenter(model_config, training_config, lexicon)

    def collate_bucket(self, bucket: Bucket) -> list[Batch]:
        """Return the batches of `bucket`. They depend on it and the seed, and not on the worker that builds them."""
        rng = Random(f"{self._config.seed} {bucket.step}")
        examples = map(pickle.loads, bucket.pickled_examples)
        if bucket.step is None:
            rows = [(build_request(example, self._structure_signals), example) for example in examples]
        else:
            rows = [self._augmenter.augment_example(example, rng) for example in examples]
        rows.sort(key=lambda row: self._batch_builder.count_positions(*row))

        batches = []
        for start in range(0, len(rows), self._config.batch_size):
            batch_rows = rows[start : start + self._config.batch_size]
            batch = self._batch_builder.build_batch([row[0] for row in batch_rows], [row[1] for row in batch_rows])
            is_supervised = self._config.method is MethodName.SUPERVISED
            batches.append(batch._replace(requests=[], examples=[]) if is_supervised else batch)
        rng.shuffle(batches)
        return batches
