"""GPT-2's fp16 graphs, one for the prefill and one for a decode step, in the forms that are fastest on CUDA."""

from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional
from transformers import GPT2Model

from compro_cli.formats.manifests import Precision
from compro_cli.onnx_graphs.builder import FLOAT

from .gpt2_graph import AttentionWeights, CacheUpdate, DecoderBuilder, HeadWeights

_HEAD_ALIGNMENT = 64  # A matrix product is five times slower for an unaligned column count.
_BIAS_CHANNEL_COUNT = 8  # The fewest that keep the head's input aligned.
_MASKED_LOGIT = -2e4  # It stands for -inf, which a matrix product would turn into NaN. Twice it fits in float16.


class _CudaBuilder(DecoderBuilder):
    """Fuses the residual sums into the layer norms, and passes over the logits as rarely as possible, in float16."""

    def __init__(self, gpt2: GPT2Model, weights: HeadWeights) -> None:
        super().__init__(gpt2, weights, Precision.FP16)
        self._padding_size = -len(weights.vocabulary) % _HEAD_ALIGNMENT

    def add_and_normalize(
        self, update: ir.Value, bias: torch.Tensor, residual: ir.Value, norm: Any
    ) -> tuple[ir.Value, ir.Value]:
        # The kernel accumulates in float32, so GPT-2's activations of up to 3,000 do not overflow its variance.
        weights = map(self.add_weight, (norm.weight, norm.bias, bias))
        normalized, mean, inverse_std, total = self.contrib_op.SkipLayerNormalization(
            update, residual, *weights, epsilon=norm.eps, _outputs=4
        )
        mean.name = ""  # An unnamed output is not computed.
        inverse_std.name = ""
        return normalized, total

    def compute_logits(self, hidden_states: ir.Value) -> ir.Value:
        """The last columns are padding. Constant input channels give them _MASKED_LOGIT within the same product."""
        head = functional.pad(self.weights.head, (0, self._padding_size, 0, _BIAS_CHANNEL_COUNT))
        head[-1, len(self.weights.vocabulary) :] = _MASKED_LOGIT
        padding = [0, 0, 0, 0, 0, _BIAS_CHANNEL_COUNT]
        return self.apply_matrix(self.op.Pad(hidden_states, padding, self.add_weight([1])), head)

    def select_top_tokens(self, logprobs: ir.Value, bias_index: ir.Value, top_k: ir.Value) -> tuple[ir.Value, ir.Value]:
        op = self.op
        bias_table = op.Cast(op.Max(self.get_bias_table(), _MASKED_LOGIT), to=self.dtype)
        bias_table = op.Pad(bias_table, [0, 0, 0, self._padding_size])
        # A product with one-hot vectors is several times faster than Gather.
        table_indices = op.Range(0, op.Gather(op.Shape(bias_table), 0), 1)
        one_hot = op.Cast(op.Equal(op.Unsqueeze(bias_index, [2]), table_indices), to=self.dtype)
        biased_logprobs = op.Add(logprobs, op.MatMul(one_hot, bias_table))
        top_logprobs, top_indices = op.TopK(biased_logprobs, top_k, axis=-1, _outputs=2)
        top_logprobs = op.Cast(top_logprobs, to=FLOAT)
        is_masked = op.Less(top_logprobs, self.add_constant([_MASKED_LOGIT / 2], np.float32))
        top_logprobs = op.Where(is_masked, self.add_constant([-np.inf], np.float32), top_logprobs)
        vocabulary = np.pad(self.weights.vocabulary.numpy(), (0, self._padding_size), "edge")
        return top_logprobs, op.Gather(self.add_constant(vocabulary), top_indices)


class PrefillBuilder(_CudaBuilder):
    """Its graph allocates the cache, and attends to the prompt without a mask, which allows FlashAttention."""

    def get_input_embeds(self) -> ir.Value:
        return self.get_prompt_embeds()

    def get_past_tensor(self, index: int) -> ir.Value:
        return self._zero_tensor

    @cached_property
    def _zero_tensor(self) -> ir.Value:
        op = self.op
        mask_shape = op.Shape(self.get_attention_mask(is_last_layer=True))
        shape = op.Concat(op.Gather(mask_shape, [0, 3]), [self.hidden_size], axis=0)
        return op.ConstantOfShape(shape, value=ir.tensor(np.zeros(1, np.float16)))

    def apply_attention(
        self, inputs: ir.Value, keys: CacheUpdate, values: CacheUpdate, weights: AttentionWeights, is_last_layer: bool
    ) -> ir.Value:
        if is_last_layer:
            return super().apply_attention(inputs, keys, values, weights, is_last_layer)
        attended = self.op.Attention(
            self.apply_matrix(inputs, weights.query, weights.query_bias),
            keys.new_slots,
            values.new_slots,
            is_causal=1,
            q_num_heads=self.head_count,
            kv_num_heads=self.head_count,
        )
        return self.apply_matrix(attended, weights.output)


class DecodeStepBuilder(_CudaBuilder):
    """Its graph attends with pairs of heads merged, which halves the time of attention.

    The kernel computes a tile of 64 queries per head, and a row has only about five. A merged head therefore gets each
    query twice, each time with the channels of one of its two heads zeroed, and the other half of each result is
    discarded. Both selections are folded into the projections.
    """

    def get_input_embeds(self) -> ir.Value:
        return self.get_token_embeds()

    def select_predicting_positions(self, values: ir.Value, size: int) -> ir.Value:
        return values

    @cached_property
    def _doubled_mask(self) -> ir.Value:
        op = self.op
        mask = self.get_attention_mask(is_last_layer=False)
        shape = op.Concat([0, 1, -1], op.Shape(mask, start=3), axis=0)
        return op.Reshape(op.Concat(mask, mask, axis=3), shape)

    def apply_attention(
        self, inputs: ir.Value, keys: CacheUpdate, values: CacheUpdate, weights: AttentionWeights, is_last_layer: bool
    ) -> ir.Value:
        op = self.op
        head_size = self.hidden_size // self.head_count
        # (2 * hidden_size,): the channels of the even heads, and then those of the odd heads.
        is_kept = (torch.arange(self.hidden_size) // head_size % 2 == torch.arange(2)[:, None]).flatten()
        queries = self.apply_matrix(inputs, weights.query.tile(2) * is_kept, weights.query_bias.tile(2) * is_kept)
        attended = op.Attention(
            op.Reshape(queries, [0, -1, self.hidden_size]),
            keys.all_slots,
            values.all_slots,
            self._doubled_mask,
            scale=head_size**-0.5,
            q_num_heads=self.head_count // 2,
            kv_num_heads=self.head_count // 2,
        )
        attended = op.Reshape(attended, [0, -1, 2 * self.hidden_size])
        return self.apply_matrix(attended, weights.output.tile(2, 1) * is_kept[:, None])
