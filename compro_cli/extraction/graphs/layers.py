"""The layers that all extraction models share, built from their published weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from safetensors import safe_open

from compro_cli.formats.manifests import Precision
from compro_cli.onnx_graphs.builder import GraphBuilder, save_graph
from compro_cli.onnx_graphs.quantization import quantize_matmuls_

_OPSET = 21

Activation = Callable[[ir.Value], ir.Value]


class LayerBuilder(GraphBuilder):
    def __init__(self, weights_path: Path, precision: Precision) -> None:
        """Start a graph that computes in `precision`, with the weights in the safetensors file `weights_path`."""
        super().__init__(precision, _OPSET)
        self._weights = safe_open(weights_path, "numpy")
        self._float_nodes: set[Any] = set()
        self.is_quantized = precision is Precision.INT8

    def read_weight(self, key: str) -> np.ndarray:
        return self._weights.get_tensor(key)

    def read_layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the bias of the layer `name`."""
        return self.read_weight(f"{name}.weight"), self.read_weight(f"{name}.bias")

    def save_graph(self, path: Path) -> None:
        model = self.build_model()
        if self.is_quantized:
            quantize_matmuls_(model, self._float_nodes)
        save_graph(model, path)

    def repeat_for_batch(self, value: ir.Value, batch: ir.Value) -> ir.Value:
        """Broadcast `value` to three axes, of which the first has the size of the first axis of `batch`."""
        shape = self.op.Concat(self.op.Shape(batch, end=1), self.add_constant([1, 1], np.int64), axis=0)
        return self.op.Expand(value, shape)

    def apply_linear(self, inputs: ir.Value, name: str) -> ir.Value:
        return self.apply_weight(inputs, *self.read_layer(name))

    def apply_weight(self, inputs: ir.Value, weight: np.ndarray, bias: np.ndarray | None = None) -> ir.Value:
        """Multiply `inputs` by `weight`, shape (output_size, input_size), in the graph's precision."""
        return self.apply_matrix(inputs, weight.T, bias)

    def apply_float_weight(self, inputs: ir.Value, weight: np.ndarray, bias: np.ndarray | None = None) -> ir.Value:
        """Like `apply_weight`, but never in int8."""
        product = self.apply_weight(inputs, weight)
        self._float_nodes.add(product.producer())
        return product if bias is None else self.op.Add(product, self.add_weight(bias))

    def apply_layer_norm(self, inputs: ir.Value, name: str, epsilon: float) -> ir.Value:
        return self.op.LayerNormalization(inputs, *map(self.add_weight, self.read_layer(name)), epsilon=epsilon)

    def apply_mlp(self, inputs: ir.Value, name: str, activation: Activation) -> ir.Value:
        return self.apply_linear(activation(self.apply_linear(inputs, f"{name}.fc1")), f"{name}.fc2")

    def apply_attention(
        self, queries: ir.Value, keys: ir.Value, values: ir.Value, name: str, head_count: int, is_causal: bool = False
    ) -> ir.Value:
        """Apply the attention layer `name`, with its four projections."""
        value_weight, value_bias = self.read_layer(f"{name}.v_proj")
        output_weight, output_bias = self.read_layer(f"{name}.out_proj")
        # The key bias cancels in the softmax, and the value bias is folded into the output bias.
        attended = self.contrib_op.MultiHeadAttention(
            self.apply_linear(queries, f"{name}.q_proj"),
            self.apply_weight(keys, self.read_weight(f"{name}.k_proj.weight")),
            self.apply_weight(values, value_weight),
            num_heads=head_count,
            unidirectional=int(is_causal),
        )
        return self.apply_weight(attended, output_weight, output_bias + output_weight @ value_bias)
