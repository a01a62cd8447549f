"""The token, phrase and gate losses, the interface of a training method, and supervised training."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from compro_cli.models.gpt2 import build_output_head
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.models.torch_utils import to_device
from compro_cli.signals.collator import PADDING_GROUP, PromptInputs
from compro_cli.training.batches import Batch, Targets
from compro_cli.training.config import TrainingConfig
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.frozen_gpt2 import FrozenGPT2

_HEAD_ROW_MULTIPLE = 64  # A GPU's fast matrix kernels require aligned dimensions.
_PHRASE_LOGIT_SCALE = 0.025  # Divided by the variance of GPT-2's embeddings, which depends on the model size.


class StepOutput(NamedTuple):
    loss: Tensor  # The scalar to minimize.
    reported_losses: Tensor  # The progress bar shows their mean.


class TrainingMethod(Protocol):
    def training_step(self, batch: Batch, rng: np.random.Generator) -> StepOutput:
        """Return the loss of `batch`. All sampling must use `rng`, so that a resumed run is reproducible."""

    def validation_step(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        """Return a vector of losses for `batch`. The mean over all batches selects the best epoch."""


class LossTerms(NamedTuple):
    token_losses: Tensor  # (token_count,): the cross-entropy of each target token in the softmax, including EOS.
    token_logits: Tensor  # (token_count, softmax_size): the logits of those tokens.
    sample_losses: Tensor  # (sampled_token_count,): the same as `token_losses`, for the sampled captions.
    phrase_loss: Tensor
    gate_loss: Tensor

    def compute_supervised_loss(self, config: TrainingConfig) -> Tensor:
        return (
            self.token_losses.mean()
            + config.phrase_loss_weight * self.phrase_loss
            + config.gate_loss_weight * self.gate_loss
        )


class CaptionLoss:
    """Computes the losses of the prompts of `network`, with GPT-2's output restricted to `softmax_token_ids`.

    `network` and `features` must be on the device of `gpt2`. No method synchronizes with it.
    """

    def __init__(
        self, network: PromptNetwork, softmax_token_ids: Tensor, gpt2: FrozenGPT2, features: DeviceFeatures
    ) -> None:
        self._network = network
        self._gpt2 = gpt2
        self._features = features
        output_head = build_output_head(gpt2.model, softmax_token_ids)
        self._softmax_size = len(output_head)
        self._phrase_logit_scale = _PHRASE_LOGIT_SCALE / float(output_head.var())
        padding = (0, 0, 0, -len(output_head) % _HEAD_ROW_MULTIPLE)
        self._output_head = functional.pad(output_head, padding).to(gpt2.compute_dtype)

    def encode_prompts(self, inputs: PromptInputs) -> Tensor:
        """Return the float32 prompt embeddings of `inputs`, shape (row_count, prompt_length, gpt2_hidden_size)."""
        features = self._features.gather_features(inputs.features)
        with self._enable_autocast():
            return self._network(features, *map(self._to_device, inputs[1:]), self._gpt2.token_embeddings).float()

    def compute_batch_losses(self, batch: Batch) -> LossTerms:
        return self.compute_losses(self.encode_prompts(batch.inputs), batch.targets)

    def compute_losses(self, prompt_embeds: Tensor, targets: Targets) -> LossTerms:
        hidden_states = self._gpt2.compute_hidden_states(prompt_embeds, targets.sequences)
        slots, labels = np.hstack([targets.token_targets, targets.sample_targets[:2]])
        logits = self._compute_logits(self._select_rows(hidden_states, slots))
        losses = functional.cross_entropy(logits, self._to_device(labels), reduction="none")
        token_count = targets.token_targets.shape[1]
        return LossTerms(
            token_losses=losses[:token_count],
            token_logits=logits[:token_count],
            sample_losses=losses[token_count:],
            phrase_loss=self._compute_phrase_loss(prompt_embeds, targets),
            gate_loss=self._compute_gate_loss(prompt_embeds, targets, hidden_states),
        )

    def _compute_phrase_loss(self, prompt_embeds: Tensor, targets: Targets) -> Tensor:
        """Return the mean cross-entropy of each phrase's last words, predicted from the end of its content prompt.

        This loss moves those positions toward the words' token embeddings, which GPT-2 copies reliably.
        """
        prompt_indices, labels = targets.phrase_targets
        if len(prompt_indices) == 0:
            return prompt_embeds.new_zeros(())
        phrase_embeds = self._select_rows(prompt_embeds.flatten(0, 1), prompt_indices)
        logits = self._compute_logits(phrase_embeds * self._phrase_logit_scale)
        return functional.cross_entropy(logits, self._to_device(labels))

    def _compute_gate_loss(self, prompt_embeds: Tensor, targets: Targets, hidden_states: Tensor) -> Tensor:
        """Return the mean cross-entropy of assigning each token to one of its row's sets, or to none."""
        gate = self._network.gate
        slots, row_indices, token_ids, labels = targets.gate_targets
        if gate is None or len(token_ids) < 2:  # Batch normalization requires two tokens.
            return prompt_embeds.new_zeros(())
        token_states = self._select_rows(hidden_states, slots).float()
        queries = gate.compute_queries(self._gpt2.embed_tokens(token_ids), token_states)
        key_indices = targets.key_prompt_indices[row_indices]  # (token_count, set_count)
        prompt_keys = gate.compute_keys(prompt_embeds).flatten(0, 1)
        keys = self._select_rows(prompt_keys, key_indices.clip(0).ravel()).unflatten(0, key_indices.shape)
        gate_logits = (keys * queries[:, None]).sum(dim=2)
        gate_logits = gate_logits.masked_fill(self._to_device(key_indices == PADDING_GROUP), -torch.inf)
        # Class 0, no set, has a constant logit of 0.
        return functional.cross_entropy(functional.pad(gate_logits, (1, 0)), self._to_device(labels))

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        padded_logits = functional.linear(hidden_states.to(self._output_head.dtype), self._output_head)
        return padded_logits[:, : self._softmax_size].float()

    def _enable_autocast(self) -> torch.autocast:
        dtype = self._gpt2.compute_dtype
        return torch.autocast(self._gpt2.device.type, dtype, enabled=dtype != torch.float32)

    def _select_rows(self, tensor: Tensor, indices: np.ndarray) -> Tensor:
        return tensor.index_select(0, self._to_device(indices))

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._gpt2.device)


class SupervisedMethod:
    """Maximizes the likelihood of the references, and reports the loss per token."""

    def __init__(self, caption_loss: CaptionLoss, config: TrainingConfig) -> None:
        self._caption_loss = caption_loss
        self._config = config

    def training_step(self, batch: Batch, rng: np.random.Generator) -> StepOutput:
        loss_terms = self._caption_loss.compute_batch_losses(batch)
        return StepOutput(loss_terms.compute_supervised_loss(self._config), loss_terms.token_losses)

    def validation_step(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        return self._caption_loss.compute_batch_losses(batch).token_losses
