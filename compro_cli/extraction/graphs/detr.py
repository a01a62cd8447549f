"""DETR: a ResNet backbone, a transformer, and a class and a box for each of its queries."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir

from compro_cli.extraction.config import DETECTOR, GraphFile, GraphTensor
from compro_cli.extraction.graphs.layers import LayerBuilder
from compro_cli.extraction.graphs.resnet import FloatResNet, QuantizedResNet
from compro_cli.formats.manifests import Precision
from compro_cli.models.pretrained import WEIGHTS_FILE, download_model

_LAYER_COUNT = 6
_HEAD_COUNT = 8
_HIDDEN_SIZE = 256
_LAYER_NORM_EPSILON = 1e-5
_POSITION_TEMPERATURE = 10000


def export_detr(output_directory: Path, precision: Precision) -> None:
    directory = download_model(DETECTOR.model_id, DETECTOR.revision)
    builder = LayerBuilder(directory / WEIGHTS_FILE, precision)
    op = builder.op
    backbone = QuantizedResNet(builder) if builder.is_quantized else FloatResNet(builder)
    projection_weight, projection_bias = builder.read_layer("model.input_projection")
    projected = builder.apply_float_weight(backbone.encode_pixels(), projection_weight.squeeze(), projection_bias)
    positions = builder.add_weight(_compute_position_embeddings())
    states = _apply_decoder(builder, _apply_encoder(builder, projected, positions), positions)

    class_logits = builder.apply_float_weight(states, *builder.read_layer("class_labels_classifier"))
    builder.add_float_output(
        GraphTensor.CLASS_PROBABILITIES, op.Softmax(op.Cast(class_logits, to=ir.DataType.FLOAT), axis=-1)
    )
    for index in range(2):
        states = op.Relu(builder.apply_float_weight(states, *builder.read_layer(f"bbox_predictor.layers.{index}")))
    box_logits = builder.apply_float_weight(states, *builder.read_layer("bbox_predictor.layers.2"))
    builder.add_float_output(GraphTensor.BOXES, op.Sigmoid(box_logits))
    builder.save_graph(output_directory / GraphFile.IMAGE)

    labels = json.loads((directory / "config.json").read_bytes())["id2label"]
    (output_directory / GraphFile.LABELS).write_text(json.dumps(labels), encoding="utf-8")


def _apply_encoder(builder: LayerBuilder, states: ir.Value, positions: ir.Value) -> ir.Value:
    for index in range(_LAYER_COUNT):
        layer = f"model.encoder.layers.{index}"
        queries = builder.op.Add(states, positions)
        states = _apply_attention(builder, states, queries, queries, states, f"{layer}.self_attn")
        states = _apply_mlp(builder, states, layer)
    return states


def _apply_decoder(builder: LayerBuilder, memory: ir.Value, memory_positions: ir.Value) -> ir.Value:
    op = builder.op
    query_embeddings = builder.read_weight("model.query_position_embeddings.weight")
    positions = builder.add_weight(query_embeddings)
    memory_keys = op.Add(memory, memory_positions)
    states = builder.repeat_for_batch(builder.add_weight(np.zeros_like(query_embeddings)), memory)
    for index in range(_LAYER_COUNT):
        layer = f"model.decoder.layers.{index}"
        queries = op.Add(states, positions)
        states = _apply_attention(builder, states, queries, queries, states, f"{layer}.self_attn")
        queries = op.Add(states, positions)
        states = _apply_attention(builder, states, queries, memory_keys, memory, f"{layer}.encoder_attn")
        states = _apply_mlp(builder, states, layer)
    return builder.apply_layer_norm(states, "model.decoder.layernorm", _LAYER_NORM_EPSILON)


def _apply_attention(
    builder: LayerBuilder, states: ir.Value, queries: ir.Value, keys: ir.Value, values: ir.Value, name: str
) -> ir.Value:
    attended = builder.apply_attention(queries, keys, values, name, _HEAD_COUNT)
    return builder.apply_layer_norm(builder.op.Add(attended, states), f"{name}_layer_norm", _LAYER_NORM_EPSILON)


def _apply_mlp(builder: LayerBuilder, states: ir.Value, layer: str) -> ir.Value:
    update = builder.apply_mlp(states, layer, builder.op.Relu)
    return builder.apply_layer_norm(builder.op.Add(update, states), f"{layer}.final_layer_norm", _LAYER_NORM_EPSILON)


def _compute_position_embeddings() -> np.ndarray:
    """Return the sinusoidal embeddings of the feature map's positions, with shape (position_count, hidden_size)."""
    grid_size = DETECTOR.grid_size
    frequency_count = _HIDDEN_SIZE // 4
    # (position_count, 2): y, then x.
    coordinates = (np.indices((grid_size, grid_size)).reshape(2, -1).T + 1) * 2 * np.pi / grid_size
    angles = coordinates[..., None] / _POSITION_TEMPERATURE ** (np.arange(frequency_count) / frequency_count)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, _HIDDEN_SIZE)
