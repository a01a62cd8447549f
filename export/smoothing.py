"""SmoothQuant, which prepares GPT-2 for int8 activations."""

from typing import Any

import torch
from transformers import GPT2Model


def smooth_activations_(gpt2: GPT2Model, heads: list[torch.Tensor], calibration_embeds: list[torch.Tensor]) -> None:
    """Apply SmoothQuant in place to `gpt2` and to the `heads` that read its last state, preserving their outputs.

    A few channels are a hundred times larger than the rest, and would leave those without quantization levels. Dividing
    a channel in its layer norm and multiplying it in the following weights moves part of that range into the weights.
    Each of `calibration_embeds` is a typical input, shape (positions, hidden_size).
    """
    max_activations: dict[Any, torch.Tensor] = {}

    def record_activations(norm: Any, inputs: Any, output: torch.Tensor) -> None:
        previous = max_activations.get(norm, torch.tensor(1e-3))
        max_activations[norm] = torch.maximum(output.abs().amax(dim=(0, 1)), previous)

    weights_by_norm = {gpt2.ln_f: heads}
    for block in gpt2.h:
        weights_by_norm[block.ln_1] = [block.attn.c_attn.weight]
        weights_by_norm[block.ln_2] = [block.mlp.c_fc.weight]
    hooks = [norm.register_forward_hook(record_activations) for norm in weights_by_norm]
    for input_embeds in calibration_embeds:
        gpt2(inputs_embeds=input_embeds[None])
    for hook in hooks:
        hook.remove()
    for norm, weights in weights_by_norm.items():
        scales = (max_activations[norm] / weights[0].abs().amax(dim=1)).sqrt()
        norm.weight /= scales
        norm.bias /= scales
        for weight in weights:
            weight *= scales[:, None]
