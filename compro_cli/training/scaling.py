"""Fits the compact preset's batch size, learning rate and epochs to the device and to the amount of data."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from compro_cli.formats.manifests import ModelConfig, ModelSize
from compro_cli.training.config import MethodName, RunConfig, TrainingConfig, replace_fields

# The starters' (batch size, learning rate), for a GPU with at least _FULL_BATCH_MEMORY_BYTES.
_FULL_BATCHES = {ModelSize.BASE: (448, 1.2e-3), ModelSize.MEDIUM: (320, 6e-4), ModelSize.LARGE: (256, 5e-4)}
_FULL_BATCH_MEMORY_BYTES = 48 << 30
_MIN_BATCH_SIZE = 16
_BATCH_SIZE_MULTIPLE = 8
_MIN_STEPS_PER_EPOCH = 64
# Training from `--init` runs enough epochs for this many rows, within these limits.
_FINE_TUNING_ROW_COUNT = 1500
_MIN_FINE_TUNING_EPOCHS = 3
_MAX_FINE_TUNING_EPOCHS = 20
_MIN_SORTER_EXAMPLE_COUNT = 5000  # With fewer, a trained sorter would overfit.


@dataclass(frozen=True, slots=True)
class Workload:
    example_count: int
    cuda_memory_bytes: int | None  # None on the CPU.
    init_config: ModelConfig | None


def scale_training_config(config: RunConfig, workload: Workload, set_keys: Collection[str]) -> RunConfig:
    """Return `config` with the hyperparameters that suit `workload`, except for the `--set` keys in `set_keys`."""
    if config.preset != "compact":
        return config

    def apply_defaults(training_config: TrainingConfig, **values: object) -> TrainingConfig:
        fields = TrainingConfig.model_fields
        changes = {name: value for name, value in values.items() if fields[name].alias not in set_keys}
        return replace_fields(training_config, **changes)

    training = apply_defaults(config.training, batch_size=_select_batch_size(config, workload))
    init_config = workload.init_config
    if init_config and init_config.has_sorter and workload.example_count < _MIN_SORTER_EXAMPLE_COUNT:
        training = apply_defaults(training, sorter_epoch_count=0)
    if training.method is MethodName.SUPERVISED:
        full_batch_size, full_learning_rate = _FULL_BATCHES[config.model.size]
        # Adam's update noise is unchanged if the learning rate scales with the square root of the batch size.
        learning_rate = full_learning_rate * math.sqrt(min(1, training.batch_size / full_batch_size))
        training = apply_defaults(training, learning_rate=float(f"{learning_rate:.2g}"))
        if init_config:
            epoch_count = math.ceil(_FINE_TUNING_ROW_COUNT / workload.example_count)
            epoch_count = min(max(epoch_count, _MIN_FINE_TUNING_EPOCHS), _MAX_FINE_TUNING_EPOCHS)
            training = apply_defaults(training, epoch_count=epoch_count)
        if init_config and init_config.has_gate and init_config.size == config.model.size:
            training = apply_defaults(training, head_learning_rate=training.learning_rate)
    return replace(config, training=training)


def _select_batch_size(config: RunConfig, workload: Workload) -> int:
    """Return the largest batch size that suits the device and leaves enough steps in an epoch."""
    batch_size: float = config.training.batch_size
    if workload.cuda_memory_bytes is not None:
        batch_size = _FULL_BATCHES[config.model.size][0] * min(1, workload.cuda_memory_bytes / _FULL_BATCH_MEMORY_BYTES)
        if config.training.method is not MethodName.SUPERVISED:
            batch_size /= 2  # These methods also hold an engine, and samples or a teacher.
    row_count = min(config.training.max_train_rows or workload.example_count, workload.example_count)
    batch_size = min(batch_size, max(_MIN_BATCH_SIZE, row_count / _MIN_STEPS_PER_EPOCH))
    return max(1, int(batch_size // _BATCH_SIZE_MULTIPLE)) * _BATCH_SIZE_MULTIPLE
