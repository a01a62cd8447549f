import numpy as np
import pytest
import safetensors.numpy

from compro_cli.devices import CPU
from compro_cli.engine.session import Session
from compro_cli.extraction.graph_cache import compute_outputs
from compro_cli.extraction.graphs.layers import LayerBuilder
from compro_cli.formats.manifests import Precision
from compro_cli.onnx_graphs.quantization import quantize_weight


@pytest.mark.parametrize("has_relu", [False, True])
def test_int8_product_quantizes_each_token_separately(tmp_path, has_relu):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(8, 128)).astype(np.float32)
    safetensors.numpy.save_file({"layer.weight": weight, "layer.bias": np.ones(8, np.float32)}, tmp_path / "weights")
    builder = LayerBuilder(tmp_path / "weights", Precision.INT8)
    inputs = builder.add_input("inputs", builder.dtype, [1, 3, 128])
    builder.add_float_output("outputs", builder.apply_linear(builder.op.Relu(inputs) if has_relu else inputs, "layer"))
    builder.save_graph(tmp_path / "graph.onnx")

    magnitudes = np.float32([[0], [1], [1000]])
    tokens = rng.normal(size=(1, 3, 128)).astype(np.float32) * magnitudes
    outputs = compute_outputs(Session(tmp_path / "graph.onnx", CPU), {"inputs": tokens})["outputs"]
    expected = (tokens.clip(0) if has_relu else tokens) @ weight.T + 1
    assert (abs(outputs - expected) <= 0.6 * magnitudes).all()


def test_quantize_weight_cannot_saturate_16_bit_sums():
    quantized, scales = quantize_weight(np.float32([[-3, 3, 1], [0, 0, 0]]))
    assert 2 * 255 * int(abs(quantized).max()) <= np.iinfo(np.int16).max
    np.testing.assert_allclose(quantized * scales[:, None], [[-3, 3, 1], [0, 0, 0]], atol=0.03)
