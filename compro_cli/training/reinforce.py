"""Self-critical sequence training: REINFORCE with a leave-one-out baseline."""

import numpy as np
import torch
from torch import Tensor

from compro_cli.engine.engine import Engine
from compro_cli.engine.sampling import SamplingParams
from compro_cli.models.torch_utils import to_device
from compro_cli.parallel import WorkerPool
from compro_cli.training.batches import Batch, BatchBuilder
from compro_cli.training.config import TrainingConfig
from compro_cli.training.losses import CaptionLoss, StepOutput
from compro_cli.training.rewards import RewardFunction, SampleGroup

_GROUPS_PER_TASK = 4


class ReinforceMethod:
    """Increases the likelihood of each row's samples that have a higher reward than its others.

    The reported losses are the negated rewards. GPT-2 is frozen, so `engine`, that of the `--init` checkpoint, can
    sample from the prompts of the network being trained. An augmented example is scored against its augmented
    reference, so following an unusual phrase order is rewarded.
    """

    def __init__(
        self,
        caption_loss: CaptionLoss,
        config: TrainingConfig,
        batch_builder: BatchBuilder,
        engine: Engine,
        reward_pool: WorkerPool[RewardFunction],
    ) -> None:
        self._caption_loss = caption_loss
        self._config = config
        self._batch_builder = batch_builder
        self._engine = engine
        self._reward_pool = reward_pool

    def training_step(self, batch: Batch, rng: np.random.Generator) -> StepOutput:
        prompt_embeds = self._caption_loss.encode_prompts(batch.inputs)
        samples_by_row, rewards = self._sample_captions(batch, prompt_embeds, rng)
        # This equals each reward minus the mean of the other rewards in its row.
        sample_count = self._config.sample_count
        advantages = (rewards - rewards.mean(dim=1, keepdim=True)) * sample_count / (sample_count - 1)
        targets = self._batch_builder.build_targets(batch.inputs, batch.examples, samples_by_row)
        loss_terms = self._caption_loss.compute_losses(prompt_embeds, targets)
        *_, sample_indices = targets.sample_targets
        token_advantages = advantages.flatten()[to_device(sample_indices, advantages.device)]
        policy_loss = (token_advantages * loss_terms.sample_losses).mean()
        loss = policy_loss + self._config.reference_loss_weight * loss_terms.compute_supervised_loss(self._config)
        return StepOutput(loss, -rewards.flatten())

    def validation_step(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        _, rewards = self._sample_captions(batch, self._caption_loss.encode_prompts(batch.inputs), rng)
        return -rewards.flatten()

    def _sample_captions(
        self, batch: Batch, prompt_embeds: Tensor, rng: np.random.Generator
    ) -> tuple[list[list[list[int]]], Tensor]:
        """Return each row's samples as GPT-2 token ids, and their rewards, shape (row_count, sample_count)."""
        sampling_params = SamplingParams(self._config.sample_count, self._config.temperature, rng)
        samples_by_row = self._engine.sample_tokens(batch.requests, prompt_embeds.numpy(force=True), sampling_params)
        return samples_by_row, torch.tensor(self._compute_rewards(batch, samples_by_row), device=prompt_embeds.device)

    def _compute_rewards(self, batch: Batch, samples_by_row: list[list[list[int]]]) -> list[list[float]]:
        groups = []
        for samples, request, example in zip(samples_by_row, batch.requests, batch.examples, strict=True):
            captions = [self._engine.vocabulary.decode_tokens(sample) for sample in samples]
            groups.append(SampleGroup(captions, request.controls, example.caption))
        tasks = (groups[start : start + _GROUPS_PER_TASK] for start in range(0, len(groups), _GROUPS_PER_TASK))
        task_results = self._reward_pool.map_tasks(RewardFunction.compute_rewards, tasks)
        return [row_rewards for task_result in task_results for row_rewards in task_result]
