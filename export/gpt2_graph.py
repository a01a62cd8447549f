"""GPT-2 as one ONNX graph for both prefill and decode steps, with a KV cache that it updates in place.

It is built by hand because exported transformers graphs copy the cache at every step and return all logits.
formats/graph_io.py describes its tensors, and cuda_graphs.py specializes it.
"""

from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from transformers import GPT2Model

from compro_cli.formats.graph_io import (
    PAST_KEY_VALUES_PREFIX,
    PRESENT_KEY_VALUES_PREFIX,
    CacheGatherTensor,
    DecoderTensor,
)
from compro_cli.formats.manifests import Precision
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import build_output_head
from compro_cli.onnx_graphs.builder import BOOL, FLOAT, INT64, GraphBuilder

_OPSET = 24  # The first with TensorScatter.


class GateWeights(NamedTuple):
    input_projection: torch.Tensor  # (hidden_size, gate_size)
    state_projection: torch.Tensor  # (hidden_size, gate_size)
    bias: torch.Tensor  # (gate_size,)


class HeadWeights(NamedTuple):
    """The weights that read GPT-2's last hidden state."""

    vocabulary: torch.Tensor  # (vocabulary_size,): the token ids that `head` predicts. EOS is the last.
    head: torch.Tensor  # (hidden_size, vocabulary_size): their embeddings minus `mean_embedding`
    mean_embedding: torch.Tensor  # (hidden_size,)
    state_scales: torch.Tensor  # (hidden_size, 1): the factors that undo SmoothQuant's scaling of the state
    gate: GateWeights | None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, gpt2: GPT2Model) -> "HeadWeights":
        gate = checkpoint.network.gate
        return cls(
            vocabulary=checkpoint.vocabulary,
            head=build_output_head(gpt2, checkpoint.vocabulary).T,
            mean_embedding=gpt2.wte.weight[checkpoint.vocabulary].mean(dim=0),
            state_scales=torch.ones(gpt2.config.n_embd, 1),
            gate=GateWeights(*gate.fold_batch_norm()) if gate else None,
        )

    def list_state_readers(self) -> list[torch.Tensor]:
        """Return the tensors whose first axis is multiplied with the last hidden state, starting with the head."""
        return [self.head, self.state_scales, *([self.gate.state_projection] if self.gate else [])]


class AttentionWeights(NamedTuple):
    query: torch.Tensor
    query_bias: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    output: torch.Tensor
    output_bias: torch.Tensor

    @classmethod
    def from_module(cls, attention: Any) -> "AttentionWeights":
        query, key, value = attention.c_attn.weight.chunk(3, dim=1)
        # The key bias cancels in the softmax, and the value bias is folded into the output bias.
        query_bias, _, value_bias = attention.c_attn.bias.chunk(3)
        output = attention.c_proj.weight
        return cls(query, query_bias, key, value, output, attention.c_proj.bias + value_bias @ output)


class CacheUpdate(NamedTuple):
    new_slots: ir.Value  # (rows, positions, hidden_size)
    all_slots: ir.Value  # (rows, slots, hidden_size)


class DecoderBuilder(GraphBuilder):
    """Builds the fp32 graph. Its public methods are those that the CUDA graphs replace."""

    def __init__(self, gpt2: GPT2Model, weights: HeadWeights, precision: Precision = Precision.FP32) -> None:
        super().__init__(precision, _OPSET)
        self.gpt2 = gpt2
        self.weights = weights
        self.hidden_size = gpt2.config.n_embd
        self.head_count = gpt2.config.n_head

    def build_graph(self) -> ir.Model:
        op = self.op
        blocks = self.gpt2.h
        input_embeds = op.Cast(self.get_input_embeds(), to=self.dtype)
        position_ids = self.add_input(DecoderTensor.POSITION_IDS, INT64, ["rows", "positions"])
        residual = op.Add(input_embeds, op.Gather(self.add_weight(self.gpt2.wpe.weight), position_ids))
        normalized = self._apply_layer_norm(residual, blocks[0].ln_1)
        next_norms = [*(block.ln_1 for block in blocks[1:]), self.gpt2.ln_f]
        for layer, (block, next_norm) in enumerate(zip(blocks, next_norms, strict=True)):
            weights = AttentionWeights.from_module(block.attn)
            keys = self._update_cache(2 * layer, self.apply_matrix(normalized, weights.key))
            values = self._update_cache(2 * layer + 1, self.apply_matrix(normalized, weights.value))
            # The last layer caches every position, but computes outputs only where a token is predicted.
            is_last_layer = layer == len(blocks) - 1
            if is_last_layer:
                normalized = self.select_predicting_positions(normalized, self.hidden_size)
                residual = self.select_predicting_positions(residual, self.hidden_size)
            attended = self.apply_attention(normalized, keys, values, weights, is_last_layer)
            normalized, residual = self.add_and_normalize(attended, weights.output_bias, residual, block.ln_2)
            mlp = block.mlp
            hidden = self.contrib_op.FastGelu(
                self.apply_matrix(normalized, mlp.c_fc.weight), self.add_weight(mlp.c_fc.bias)
            )
            update = self.apply_matrix(hidden, mlp.c_proj.weight)
            normalized, residual = self.add_and_normalize(update, mlp.c_proj.bias, residual, next_norm)
        self._add_token_outputs(normalized)
        if self.weights.gate:
            self._add_gate_outputs(input_embeds, normalized, self.weights.gate)
        return self.build_model()

    def get_input_embeds(self) -> ir.Value:
        return self.op.Concat(self.get_prompt_embeds(), self.get_token_embeds(), axis=1)

    def get_prompt_embeds(self) -> ir.Value:
        return self.add_input(DecoderTensor.PROMPT_EMBEDS, FLOAT, ["rows", "prompt_positions", self.hidden_size])

    def get_token_embeds(self) -> ir.Value:
        return self._embed_tokens(self.add_input(DecoderTensor.INPUT_IDS, INT64, ["rows", "token_positions"]))

    def get_attention_mask(self, is_last_layer: bool) -> ir.Value:
        if is_last_layer:
            return self.add_input(DecoderTensor.LOGITS_ATTENTION_MASK, BOOL, ["rows", 1, "beams", "slots"])
        return self.add_input(DecoderTensor.ATTENTION_MASK, BOOL, ["rows", 1, "positions", "slots"])

    def get_past_tensor(self, index: int) -> ir.Value:
        return self.add_input(f"{PAST_KEY_VALUES_PREFIX}{index}", self.dtype, ["rows", "slots", self.hidden_size])

    def get_bias_table(self) -> ir.Value:
        return self.add_input(DecoderTensor.LOGIT_BIAS_TABLE, FLOAT, ["biases", len(self.weights.vocabulary)])

    def select_predicting_positions(self, values: ir.Value, size: int) -> ir.Value:
        logits_indices = self.add_input(DecoderTensor.LOGITS_INDICES, INT64, ["rows", "beams"])
        return _gather_positions(self, values, logits_indices, size)

    def apply_attention(
        self, inputs: ir.Value, keys: CacheUpdate, values: CacheUpdate, weights: AttentionWeights, is_last_layer: bool
    ) -> ir.Value:
        """Return the projected output of attention, without its bias."""
        attended = self.op.Attention(
            self.apply_matrix(inputs, weights.query, weights.query_bias),
            keys.all_slots,
            values.all_slots,
            self.get_attention_mask(is_last_layer),
            q_num_heads=self.head_count,
            kv_num_heads=self.head_count,
        )
        return self.apply_matrix(attended, weights.output)

    def add_and_normalize(
        self, update: ir.Value, bias: torch.Tensor, residual: ir.Value, norm: Any
    ) -> tuple[ir.Value, ir.Value]:
        """Return `norm` of the sum of `update`, `bias` and `residual`, and that sum."""
        residual = self.op.Add(self.op.Add(update, self.add_weight(bias)), residual)
        return self._apply_layer_norm(residual, norm), residual

    def compute_logits(self, hidden_states: ir.Value) -> ir.Value:
        return self.apply_matrix(hidden_states, self.weights.head)

    def select_top_tokens(self, logprobs: ir.Value, bias_index: ir.Value, top_k: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the `top_k` highest of `logprobs` plus each beam's logit bias, in float32, and their token ids."""
        op = self.op
        biased_logprobs = op.Add(logprobs, op.Gather(self.get_bias_table(), bias_index))
        top_logprobs, top_indices = op.TopK(biased_logprobs, top_k, axis=-1, _outputs=2)
        return top_logprobs, op.Gather(self.add_constant(self.weights.vocabulary), top_indices)

    def _embed_tokens(self, token_ids: ir.Value) -> ir.Value:
        embeddings = self.add_input(DecoderTensor.TOKEN_EMBEDDINGS, FLOAT, ["tokens", self.hidden_size])
        return self.op.Gather(embeddings, token_ids)

    def _apply_layer_norm(self, inputs: ir.Value, norm: Any) -> ir.Value:
        return self.op.LayerNormalization(
            inputs, self.add_weight(norm.weight), self.add_weight(norm.bias), epsilon=norm.eps
        )

    def _update_cache(self, index: int, update: ir.Value) -> CacheUpdate:
        cache_position = self.add_input(DecoderTensor.CACHE_POSITION, INT64, ["rows"])
        present = self.op.TensorScatter(self.get_past_tensor(index), update, cache_position, axis=1)
        self.add_output(f"{PRESENT_KEY_VALUES_PREFIX}{index}", present, self.dtype, ["rows", "slots", self.hidden_size])
        return CacheUpdate(update, present)

    def _add_token_outputs(self, hidden_states: ir.Value) -> None:
        op = self.op
        weights = self.weights
        bias_index = self.add_input(DecoderTensor.LOGIT_BIAS_INDEX, INT64, ["rows", "beams"])
        top_k = self.add_input(DecoderTensor.TOP_K, INT64, [1])
        forced_token_ids = self.add_input(DecoderTensor.FORCED_TOKEN_IDS, INT64, ["rows", "beams"])

        logits = self.compute_logits(hidden_states)
        logprobs = op.LogSoftmax(logits, axis=-1)
        top_logprobs, top_token_ids = self.select_top_tokens(logprobs, bias_index, top_k)
        eos_logit, eos_logprob = (
            op.Cast(op.Gather(values, len(weights.vocabulary) - 1, axis=2), to=FLOAT) for values in (logits, logprobs)
        )

        forced_head = op.Sub(self._embed_tokens(forced_token_ids), self.add_constant(weights.mean_embedding))
        states = op.Mul(op.Cast(hidden_states, to=FLOAT), self.add_constant(weights.state_scales[:, 0]))
        forced_logit = op.ReduceSum(op.Mul(states, forced_head), [2], keepdims=0)
        forced_logprob = op.Sub(forced_logit, op.Sub(eos_logit, eos_logprob))

        self.add_output(DecoderTensor.TOP_LOGPROBS, top_logprobs, FLOAT, ["rows", "beams", "top_k"])
        self.add_output(DecoderTensor.TOP_TOKEN_IDS, top_token_ids, INT64, ["rows", "beams", "top_k"])
        self.add_output(DecoderTensor.EOS_LOGPROB, eos_logprob, FLOAT, ["rows", "beams"])
        self.add_output(DecoderTensor.FORCED_LOGPROB, forced_logprob, FLOAT, ["rows", "beams"])

    def _add_gate_outputs(self, input_embeds: ir.Value, hidden_states: ir.Value, gate: GateWeights) -> None:
        op = self.op
        gate_size = len(gate.bias)
        keys = self.apply_matrix(input_embeds, gate.input_projection)
        queries = self.apply_matrix(hidden_states, gate.state_projection, gate.bias)
        queries = op.Add(queries, self.select_predicting_positions(keys, gate_size))
        self.add_float_output(DecoderTensor.GATE_QUERIES, queries, ["rows", "beams", gate_size])
        self.add_float_output(DecoderTensor.GATE_KEYS, keys, ["rows", "positions", gate_size])


def build_cache_gather_graph(hidden_size: int, tensor_count: int, precision: Precision) -> ir.Model:
    """Return a graph that copies selected slots of `tensor_count` cache tensors into new tensors on the same device."""
    builder = GraphBuilder(precision, _OPSET)
    slot_indices = builder.add_input(CacheGatherTensor.SLOT_INDICES, INT64, ["rows", "slots"])
    for index in range(tensor_count):
        cache = builder.add_input(
            f"{CacheGatherTensor.CACHE}_{index}", builder.dtype, ["old_rows", "old_slots", hidden_size]
        )
        gathered = _gather_positions(builder, cache, slot_indices, hidden_size)
        builder.add_output(
            f"{CacheGatherTensor.GATHERED_CACHE}_{index}", gathered, builder.dtype, ["rows", "slots", hidden_size]
        )
    return builder.build_model()


def _gather_positions(builder: GraphBuilder, values: ir.Value, indices: ir.Value, size: int) -> ir.Value:
    """Gather vectors of `values`, shape (rows, positions, size), by their `indices` in the flattened batch."""
    return builder.op.Gather(builder.op.Reshape(values, [-1, size]), indices)
