"""SigLIP's image encoder, its pooling head with an attention bias per box, and its text encoder."""

import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir

from compro_cli.extraction.config import ENCODER, GraphFile, GraphTensor
from compro_cli.extraction.graphs.layers import LayerBuilder
from compro_cli.extraction.graphs.transformer import Transformer
from compro_cli.formats.manifests import Precision
from compro_cli.models.pretrained import WEIGHTS_FILE, download_model

_HEAD_COUNT = 12
_HEAD_SIZE = ENCODER.feature_dim // _HEAD_COUNT
_VISION = Transformer("vision_model", _HEAD_COUNT, "FastGelu", epsilon=1e-6)
_TEXT = Transformer("text_model", _HEAD_COUNT, "FastGelu", epsilon=1e-6)
_POOLING_HEAD = "vision_model.head"


def export_siglip_image(output_directory: Path, precision: Precision) -> None:
    weights_path = _download_siglip() / WEIGHTS_FILE
    _build_image_graph(LayerBuilder(weights_path, precision)).save_graph(output_directory / GraphFile.IMAGE)
    _build_pooling_graph(LayerBuilder(weights_path, Precision.FP32)).save_graph(output_directory / GraphFile.POOLING)


def export_siglip_text(output_directory: Path, precision: Precision) -> None:
    directory = _download_siglip()
    builder = LayerBuilder(directory / WEIGHTS_FILE, precision)
    states = _TEXT.apply_layers(builder, _TEXT.embed_tokens(builder, ENCODER.token_count))
    last_states = builder.op.Gather(states, ENCODER.token_count - 1, axis=1)
    normalized = _TEXT.apply_layer_norm(builder, last_states, "final_layer_norm")
    builder.add_float_output(GraphTensor.TEXT_EMBEDS, builder.apply_linear(normalized, "text_model.head"))
    builder.save_graph(output_directory / GraphFile.TEXT)
    shutil.copyfile(directory / "tokenizer.json", output_directory / GraphFile.TOKENIZER)


def _download_siglip() -> Path:
    """Download the files of both encoders together, so that the second export needs no network."""
    return download_model(ENCODER.model_id, ENCODER.revision, ("tokenizer.json",))


def _build_image_graph(builder: LayerBuilder) -> LayerBuilder:
    """Add the encoder and the input projections of the pooling head, which are the same for every box."""
    op = builder.op
    patch_weight, patch_bias = builder.read_layer("vision_model.embeddings.patch_embedding")
    side = ENCODER.input_side
    pixels = builder.add_input(GraphTensor.PIXELS, ir.DataType.UINT8, ["images", side, side, 3])
    patches = _VISION.embed_patches(builder, pixels, side, patch_weight, patch_bias)
    states = _VISION.apply_layers(builder, _VISION.add_position_embeddings(builder, patches))
    states = _VISION.apply_layer_norm(builder, states, "post_layernorm")

    query_weight, key_weight, value_weight = np.split(
        builder.read_weight(f"{_POOLING_HEAD}.attention.in_proj_weight"), 3
    )
    query_bias, _, value_bias = np.split(builder.read_weight(f"{_POOLING_HEAD}.attention.in_proj_bias"), 3)
    query = query_weight @ builder.read_weight(f"{_POOLING_HEAD}.probe").ravel() + query_bias
    # (head_count, feature_dim): the query is constant, so it is folded into the key projection.
    logit_weight = (query[:, None] * key_weight).reshape(_HEAD_COUNT, _HEAD_SIZE, -1).sum(axis=1) / _HEAD_SIZE**0.5
    logits = op.Transpose(builder.apply_float_weight(states, logit_weight), perm=[0, 2, 1])
    values = op.Reshape(builder.apply_weight(states, value_weight, value_bias), [0, 0, _HEAD_COUNT, _HEAD_SIZE])
    builder.add_float_output(GraphTensor.PATCH_LOGITS, op.Unsqueeze(logits, [2]))
    builder.add_float_output(GraphTensor.PATCH_VALUES, op.Transpose(values, perm=[0, 2, 1, 3]))
    return builder


def _build_pooling_graph(builder: LayerBuilder) -> LayerBuilder:
    op = builder.op
    patch_count = ENCODER.grid_size**2
    logits = builder.add_input(GraphTensor.PATCH_LOGITS, builder.dtype, ["images", _HEAD_COUNT, 1, patch_count])
    values = builder.add_input(
        GraphTensor.PATCH_VALUES, builder.dtype, ["images", _HEAD_COUNT, patch_count, _HEAD_SIZE]
    )
    coverage = builder.add_input(GraphTensor.PATCH_COVERAGE, builder.dtype, ["images", "boxes", patch_count])
    # (image_count, head_count, box_count, patch_count)
    weights = op.Softmax(op.Add(logits, op.Unsqueeze(op.Log(coverage), [1])), axis=-1)
    attended = op.Reshape(op.Transpose(op.MatMul(weights, values), perm=[0, 2, 1, 3]), [0, 0, ENCODER.feature_dim])
    pooled = builder.apply_linear(attended, f"{_POOLING_HEAD}.attention.out_proj")
    normalized = _VISION.apply_layer_norm(builder, pooled, "head.layernorm")
    update = builder.apply_mlp(normalized, f"{_POOLING_HEAD}.mlp", builder.contrib_op.FastGelu)
    builder.add_float_output(GraphTensor.FEATURES, op.Add(pooled, update))
    return builder
