"""int8 matrix products for the CPU.

Activations are quantized per token, so that a token's result does not depend on the rest of its batch. onnxruntime's
dynamic quantizer uses one scale per tensor, and so cannot do this.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

_MIN_INPUT_SIZE = 128  # Products with fewer input channels gain nothing.
# Without VNNI, the fast int8 kernel sums two products in 16 bits. With this bound, the sum cannot saturate.
_MAX_QUANTIZED_WEIGHT = 64
_MIN_SCALE = 1e-12
_SIGNED_ZERO_POINT = 128
# The outputs of these operators are barely negative, so nearly all quantization levels go to positive values.
_RECTIFIERS = frozenset({"FastGelu", "Gelu", "QuickGelu", "Relu"})
_MIN_RECTIFIED_VALUE = -0.17
_RECTIFIED_ZERO_POINT = 16


class _QuantizedTokens(NamedTuple):
    values: ir.Value  # uint8
    scales: ir.Value  # One for each token.
    zero_point: ir.Value


def quantize_matmuls_(model: ir.Model, float_nodes: Collection[ir.Node] = ()) -> None:
    """Replace, in place, each product of activations and a weight matrix in `model` with an int8 product.

    The nodes in `float_nodes` are kept.
    """
    graph = model.graph
    graph.opset_imports["com.microsoft"] = 1
    tokens_by_input: dict[ir.Value, _QuantizedTokens] = {}
    replaced_weights = set()
    for node in [node for node in graph if node.op_type == "MatMul" and node not in float_nodes]:
        activations, weight = node.inputs
        if activations is None or weight is None or weight.const_value is None:
            continue
        matrix = weight.const_value.numpy()
        if len(matrix) < _MIN_INPUT_SIZE:
            continue
        tape = ir.tape.Tape()
        if activations not in tokens_by_input:
            tokens_by_input[activations] = _quantize_tokens(graph, tape, activations, len(matrix))
        tokens = tokens_by_input[activations]
        quantized_weight, weight_scales = quantize_weight(matrix.T)
        inputs = [
            tokens.values,
            _add_constant(graph, quantized_weight.T, np.int8),
            tokens.scales,
            _add_constant(graph, weight_scales),
            tokens.zero_point,
        ]
        product = tape.op("MatMulIntegerToFloat", inputs, domain="com.microsoft")
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [product])
        replaced_weights.add(weight)
    for weight in replaced_weights:
        del graph.initializers[str(weight.name)]


def quantize_weight(weight: np.ndarray, min_scales: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return `weight` as int8, and the scale of each output channel, which is its first axis."""
    rows = weight.reshape(len(weight), -1)
    scales = np.maximum(np.abs(rows).max(axis=1) / _MAX_QUANTIZED_WEIGHT, min_scales).clip(_MIN_SCALE)
    return np.rint(rows / scales[:, None]).astype(np.int8).reshape(weight.shape), scales


def _quantize_tokens(graph: ir.Graph, tape: ir.tape.Tape, inputs: ir.Value, channel_count: int) -> _QuantizedTokens:
    last_axis = _add_constant(graph, [-1], np.int64)
    magnitudes = [tape.op("ReduceMax", [inputs, last_axis])]
    producer = inputs.producer()
    if producer is not None and producer.op_type in _RECTIFIERS:
        zero_point = _RECTIFIED_ZERO_POINT
        magnitudes.append(_add_constant(graph, -_MIN_RECTIFIED_VALUE / zero_point * (255 - zero_point)))
    else:
        zero_point = _SIGNED_ZERO_POINT
        magnitudes += [tape.op("Neg", [tape.op("ReduceMin", [inputs, last_axis])]), _add_constant(graph, _MIN_SCALE)]
    scales = tape.op("Mul", [tape.op("Max", magnitudes), _add_constant(graph, 1 / (255 - zero_point))])
    zero_point_value = _add_constant(graph, zero_point, np.uint8)
    zero_points = tape.op("Expand", [zero_point_value, tape.op("Shape", [scales])])
    values = tape.op("QuantizeLinear", [inputs, scales, zero_points], {"axis": -1, "block_size": channel_count})
    return _QuantizedTokens(values, scales, zero_point_value)


def _add_constant(graph: ir.Graph, value: Any, dtype: Any = np.float32) -> ir.Value:
    constant = ir.val(f"int8_{len(graph.initializers)}", const_value=ir.tensor(np.asarray(value, dtype, order="C")))
    graph.register_initializer(constant)
    return constant
