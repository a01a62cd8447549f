"""The forward pass of the frozen GPT-2 over packed prompts and captions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import GPT2Model

from compro_cli.formats.manifests import ModelSize
from compro_cli.models.gpt2 import load_gpt2
from compro_cli.models.torch_utils import get_fastest_dtype, is_int8_faster, to_device
from compro_cli.training.int8 import probe_int8_support, quantize_linear_layers_
from compro_cli.training.packing import PackedSequences


@dataclass(frozen=True, slots=True)
class FrozenGPT2:
    model: GPT2Model  # Its token embeddings are float32, and its other weights are `compute_dtype`.
    device: torch.device
    compute_dtype: torch.dtype

    @property
    def token_embeddings(self) -> Tensor:
        return self.model.wte.weight

    def embed_tokens(self, token_ids: np.ndarray) -> Tensor:
        return self.model.wte(to_device(token_ids, self.device))

    def compute_hidden_states(self, prompt_embeds: Tensor, sequences: PackedSequences) -> Tensor:
        """Return the last hidden state of each slot of `sequences`, shape (slot_count, hidden_size)."""
        embeddings = torch.cat([prompt_embeds.flatten(0, 1), self.embed_tokens(sequences.token_ids)])
        input_embeds = embeddings.index_select(0, to_device(sequences.embedding_indices.ravel(), self.device))
        # (sequence_count, 1, sequence_length, sequence_length): a slot attends to itself and its ancestors.
        offsets = torch.arange(sequences.subtree_ends.shape[1], device=self.device)
        subtree_ends = to_device(sequences.subtree_ends, self.device)[:, None, None]
        attention_mask = (offsets <= offsets[:, None]) & (offsets[:, None] < subtree_ends)
        attention_bias = torch.full_like(attention_mask, -torch.inf, dtype=self.compute_dtype)
        return self.model(
            inputs_embeds=input_embeds.to(self.compute_dtype).unflatten(0, sequences.embedding_indices.shape),
            position_ids=to_device(sequences.position_ids, self.device),
            attention_mask=attention_bias.masked_fill_(attention_mask, 0),
        ).last_hidden_state.flatten(0, 1)


def prepare_frozen_gpt2(size: ModelSize, device: torch.device, use_int8: bool) -> FrozenGPT2:
    """Load the GPT-2 of `size` onto `device`, in the fastest dtype.

    If `use_int8` is true, its linear layers are int8 where int8 is both faster and supported.
    """
    model = load_gpt2(size).to(device)
    compute_dtype = get_fastest_dtype(device)
    if device.type == "cpu":
        # On the CPU, the backward pass of the fused attention kernel takes a fifth of a step.
        model.set_attn_implementation("eager")
    if use_int8 and is_int8_faster(device) and probe_int8_support(compute_dtype):
        quantize_linear_layers_(model, compute_dtype)
    for module in (model.wpe, model.h, model.ln_f):
        module.to(compute_dtype)
    return FrozenGPT2(model, device, compute_dtype)
