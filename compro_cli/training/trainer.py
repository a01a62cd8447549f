"""The training loop and its resumable state."""

import json
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from compro_cli.errors import ComproError
from compro_cli.formats.weight_keys import map_from_stored_keys, map_to_stored_keys
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.models.torch_utils import seed_dropout
from compro_cli.parallel import WorkerPool
from compro_cli.progress import create_progress_bar, log
from compro_cli.storage.staging import StagingDirectory, write_atomically
from compro_cli.text.words import count_words
from compro_cli.training.batches import Batch
from compro_cli.training.collator import Bucket, TrainingCollator
from compro_cli.training.config import TrainingConfig, replace_fields
from compro_cli.training.dataset import CaptionDataset, Example
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.losses import TrainingMethod
from compro_cli.training.optimizer import ScheduledOptimizer
from compro_cli.training.sorter import train_sorter
from compro_cli.training.transfer import interpolate_weights

SAVE_INTERVAL_SECONDS = 10
_LONG_CAPTION_WORD_COUNT = 15
_STEP_RNG_STREAM = 1  # Distinct from the stream of the row order.
# cuDNN attention is excluded: it builds a plan for each input shape, and batches seldom have the same shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(slots=True)
class TrainerState:
    """Everything that a resumed run needs.

    The file has the tensors `network/<stored weight key>` and `<parameter index>/<optimizer state name>`.
    """

    network: PromptNetwork
    optimizer: torch.optim.Optimizer
    step: int = 0
    validation_losses: list[float] = field(default_factory=list)  # One for each completed epoch.

    def save(self, path: Path) -> None:
        tensors = {f"network/{key}": tensor for key, tensor in map_to_stored_keys(self.network.state_dict()).items()}
        for parameter_index, parameter_state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{parameter_index}/{name}": tensor for name, tensor in parameter_state.items()}
        progress = {"step": self.step, "validation_losses": self.validation_losses}
        write_atomically(path, save(tensors, {"notes": json.dumps(progress)}))

    def load(self, path: Path) -> None:
        with safe_open(path, "pt") as state_file:
            progress = json.loads(state_file.metadata()["notes"])
        tensors_by_prefix: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in load_file(path).items():
            prefix, name = key.split("/")
            tensors_by_prefix[prefix][name] = tensor.clone()
        self.network.load_state_dict(map_from_stored_keys(tensors_by_prefix.pop("network")))
        optimizer_state = {int(parameter_index): tensors for parameter_index, tensors in tensors_by_prefix.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        self.step = progress["step"]
        self.validation_losses = progress["validation_losses"]


class Trainer:
    """Trains the network of `checkpoint`, and keeps its state and the best checkpoint so far in `staging`.

    Each step seeds its RNGs from the step number, so a resumed run has the same result as an uninterrupted one.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        method: TrainingMethod,
        config: TrainingConfig,
        train_dataset: CaptionDataset,
        validation_dataset: CaptionDataset,
        features: DeviceFeatures,
        collator_pool: WorkerPool[TrainingCollator],
        staging: StagingDirectory,
    ) -> None:
        self._checkpoint = checkpoint
        self._method = method
        self._config = config
        self._train_dataset = train_dataset
        self._validation_dataset = validation_dataset
        self._features = features
        self._collator_pool = collator_pool
        self._staging = staging
        self._pickled_examples: list[bytes] = []
        for example in train_dataset.examples:
            self._pickled_examples += [pickle.dumps(example)] * _get_sampling_weight(example, config)
        row_count = len(self._pickled_examples)
        self._rows_per_epoch = min(config.max_train_rows or row_count, row_count)
        self._bucket_size = config.batches_per_bucket * config.batch_size
        self._steps_per_epoch = math.ceil(self._rows_per_epoch / config.batch_size)
        self._total_step_count = config.epoch_count * self._steps_per_epoch
        self._initial_network = deepcopy(checkpoint.network) if config.initial_weight_fraction else None
        self._optimizer = ScheduledOptimizer(checkpoint.network, config, self._total_step_count)
        self._state = TrainerState(checkpoint.network, self._optimizer)

    def run_training(self) -> None:
        """Train the sorter and then run all epochs, or continue from the saved state if there is one."""
        state = self._state
        if self._staging.state_path.exists():
            state.load(self._staging.state_path)
            log.info("resuming at step %d of %d", state.step, self._total_step_count)
        else:
            train_sorter(state.network, self._train_dataset, self._features, self._config)
        with sdpa_kernel(_ATTENTION_BACKENDS):
            for epoch_index in range(len(state.validation_losses), self._config.epoch_count):
                self._train_epoch(epoch_index)
                state.validation_losses.append(self._compute_validation_loss())
                log.info("epoch %d: validation loss %.4f", epoch_index + 1, state.validation_losses[-1])
                self._save_checkpoint()
                self._save_state()

    def _train_epoch(self, epoch_index: int) -> None:
        """Run the epoch's remaining steps. They synchronize with the device only when the state is saved."""
        completed_step_count = self._state.step - epoch_index * self._steps_per_epoch
        completed_row_count = min(completed_step_count * self._config.batch_size, self._rows_per_epoch)
        last_save_time = time.monotonic()
        step_losses = []
        self._state.network.train()
        description = f"epoch {epoch_index + 1}/{self._config.epoch_count}"
        with create_progress_bar(description, "rows", self._rows_per_epoch, completed_row_count) as progress_bar:
            for batch in self._iterate_train_batches(epoch_index, completed_step_count):
                step_losses.append(self._run_step(batch))
                progress_bar.update(batch.row_count)
                is_last_step = self._state.step % self._steps_per_epoch == 0
                if is_last_step or time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                    progress_bar.set_postfix(loss=f"{torch.stack(step_losses).nanmean():.3f}", refresh=False)
                    step_losses.clear()
                    self._optimizer.warn_about_skipped_steps()
                    self._save_state()
                    last_save_time = time.monotonic()

    def _iterate_train_batches(self, epoch_index: int, completed_step_count: int) -> Iterator[Batch]:
        rng = np.random.default_rng([self._config.seed, epoch_index])
        row_order = rng.permutation(len(self._pickled_examples))[: self._rows_per_epoch].tolist()
        completed_bucket_count, completed_batch_count = divmod(completed_step_count, self._config.batches_per_bucket)
        buckets = (
            Bucket(
                [self._pickled_examples[index] for index in row_order[start : start + self._bucket_size]],
                step=epoch_index * self._steps_per_epoch + start // self._config.batch_size,
            )
            for start in range(completed_bucket_count * self._bucket_size, len(row_order), self._bucket_size)
        )
        return islice(self._collate_buckets(buckets), completed_batch_count, None)

    def _collate_buckets(self, buckets: Iterable[Bucket]) -> Iterator[Batch]:
        return chain.from_iterable(self._collator_pool.map_tasks(TrainingCollator.collate_bucket, buckets))

    def _run_step(self, batch: Batch) -> Tensor:
        """Run one optimizer step on `batch`, and return the mean of its reported losses."""
        rng = np.random.default_rng([self._config.seed, self._state.step, _STEP_RNG_STREAM])
        seed_dropout(int(rng.integers(1 << 62)), self._features.device)
        output = self._method.training_step(batch, rng)
        self._optimizer.minimize_loss(output.loss, self._state.step)
        self._state.step += 1
        return output.reported_losses.detach().mean()

    @torch.no_grad()
    def _compute_validation_loss(self) -> float:
        """Return the method's mean loss on evenly spaced validation examples, without augmentation."""
        examples = self._validation_dataset.examples
        stride = math.ceil(len(examples) / (self._config.max_validation_rows or len(examples)))
        rows = list(map(pickle.dumps, examples[::stride]))
        batch_size = self._config.batch_size
        # A bucket of one batch gives every worker a part of a small table.
        buckets = (Bucket(rows[start : start + batch_size], None) for start in range(0, len(rows), batch_size))
        rng = np.random.default_rng(self._config.seed)
        batch_losses = []
        self._state.network.eval()
        with create_progress_bar("validating", "rows", len(rows)) as progress_bar:
            for batch in self._collate_buckets(buckets):
                batch_losses.append(self._method.validation_step(batch, rng))
                progress_bar.update(batch.row_count)
        loss = torch.cat(batch_losses).mean().item()
        if not math.isfinite(loss):
            raise ComproError(
                f"training has diverged: the validation loss is {loss}; delete {self._staging.output_path.parent} "
                f"and use --set learning_rate with a value below {self._config.learning_rate}"
            )
        return loss

    def _save_checkpoint(self) -> None:
        """Save the manifest, and also the weights if the last validation loss is the lowest so far."""
        validation_losses = self._state.validation_losses
        manifest = replace_fields(self._checkpoint.manifest, trained=True, validation_losses=validation_losses)
        if validation_losses[-1] > min(validation_losses):
            manifest.save(self._staging.output_path)
            return
        network = self._state.network
        if self._initial_network is not None:
            network = interpolate_weights(network, self._initial_network, self._config.initial_weight_fraction)
        best_checkpoint = Checkpoint(manifest, network, self._checkpoint.vocabulary)
        best_checkpoint.save(self._staging.output_path, getattr(torch, self._config.checkpoint_dtype))

    def _save_state(self) -> None:
        self._state.save(self._staging.state_path)


def _get_sampling_weight(example: Example, config: TrainingConfig) -> int:
    is_long = count_words(example.caption) >= _LONG_CAPTION_WORD_COUNT
    return example.sampling_weight or (config.long_caption_weight if is_long else 1)
