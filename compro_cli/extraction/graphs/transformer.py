"""The embeddings and the transformer encoder that SigLIP and OWL-ViT have in common."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compro_cli.extraction.config import GraphTensor
from compro_cli.extraction.graphs.layers import LayerBuilder

_LAYER_COUNT = 12


@dataclass(frozen=True, slots=True)
class Transformer:
    name: str  # The prefix of its weight keys.
    head_count: int
    activation: str  # The name of an operator in the com.microsoft domain.
    epsilon: float  # Of the layer norms.
    is_causal: bool = False

    def embed_patches(
        self, builder: LayerBuilder, pixels: ir.Value, side: int, weight: np.ndarray, bias: np.ndarray
    ) -> ir.Value:
        """Scale `pixels` (image_count, side, side, 3) from [0, 255] to [-1, 1], and apply the patch convolution."""
        op = builder.op
        patch_side = weight.shape[-1]
        grid_size = side // patch_side
        values = op.Mul(op.Cast(pixels, to=builder.dtype), builder.add_weight(2 / 255))
        values = op.Sub(values, builder.add_weight(1))
        patches = op.Transpose(op.Reshape(values, [-1, patch_side, grid_size, 3 * patch_side]), perm=[0, 2, 1, 3])
        patches = op.Reshape(patches, [-1, grid_size**2, 3 * patch_side**2])
        return builder.apply_float_weight(patches, weight.transpose(0, 2, 3, 1).reshape(len(weight), -1), bias)

    def embed_tokens(self, builder: LayerBuilder, token_count: int) -> ir.Value:
        """Add the token id input, and return its embeddings with those of the positions added."""
        token_ids = builder.add_input(GraphTensor.TOKEN_IDS, ir.DataType.INT64, ["texts", token_count])
        table = builder.add_weight(builder.read_weight(f"{self.name}.embeddings.token_embedding.weight"))
        return self.add_position_embeddings(builder, builder.op.Gather(table, token_ids))

    def add_position_embeddings(self, builder: LayerBuilder, inputs: ir.Value) -> ir.Value:
        table = builder.add_weight(builder.read_weight(f"{self.name}.embeddings.position_embedding.weight"))
        return builder.op.Add(inputs, table)

    def apply_layer_norm(self, builder: LayerBuilder, inputs: ir.Value, name: str) -> ir.Value:
        return builder.apply_layer_norm(inputs, f"{self.name}.{name}", self.epsilon)

    def apply_layers(self, builder: LayerBuilder, residual: ir.Value) -> ir.Value:
        activation = getattr(builder.contrib_op, self.activation)
        for index in range(_LAYER_COUNT):
            layer = f"{self.name}.encoder.layers.{index}"
            normalized = builder.apply_layer_norm(residual, f"{layer}.layer_norm1", self.epsilon)
            attended = builder.apply_attention(
                normalized, normalized, normalized, f"{layer}.self_attn", self.head_count, self.is_causal
            )
            residual = builder.op.Add(attended, residual)
            normalized = builder.apply_layer_norm(residual, f"{layer}.layer_norm2", self.epsilon)
            residual = builder.op.Add(builder.apply_mlp(normalized, f"{layer}.mlp", activation), residual)
        return residual
