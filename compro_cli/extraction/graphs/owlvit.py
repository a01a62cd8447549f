"""OWL-ViT's image encoder with its box and class heads, and its text encoder."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from transformers import CLIPTokenizer
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from compro_cli.extraction.config import LOCATOR, GraphFile, GraphTensor
from compro_cli.extraction.graphs.layers import LayerBuilder
from compro_cli.extraction.graphs.transformer import Transformer
from compro_cli.formats.manifests import Precision
from compro_cli.models.pretrained import WEIGHTS_FILE, download_model

_TOKENIZER_FILES = ("merges.txt", "special_tokens_map.json", "tokenizer_config.json", "vocab.json")
_VISION = Transformer("owlvit.vision_model", 12, "QuickGelu", epsilon=1e-5)
_TEXT = Transformer("owlvit.text_model", 8, "QuickGelu", epsilon=1e-5, is_causal=True)
_GRID_SIZE = 24
_LOGIT_EPSILON = 1e-4


def export_owlvit(output_directory: Path, precision: Precision) -> None:
    directory = download_model(LOCATOR.model_id, LOCATOR.revision, _TOKENIZER_FILES)
    weights_path = directory / WEIGHTS_FILE
    _build_image_graph(LayerBuilder(weights_path, precision)).save_graph(output_directory / GraphFile.IMAGE)
    # Each name is encoded only once, so int8 would save little time.
    text_precision = Precision.FP32 if precision is Precision.INT8 else precision
    _build_text_graph(LayerBuilder(weights_path, text_precision)).save_graph(output_directory / GraphFile.TEXT)
    CLIPTokenizer.from_pretrained(directory).backend_tokenizer.save(str(output_directory / GraphFile.TOKENIZER))


def _build_text_graph(builder: LayerBuilder) -> LayerBuilder:
    """Add the text encoder, with an output for every token. A text's embedding is that of its end token."""
    states = _TEXT.apply_layers(builder, _TEXT.embed_tokens(builder, LOCATOR.token_count))
    states = _TEXT.apply_layer_norm(builder, states, "final_layer_norm")
    projection = builder.read_weight("owlvit.text_projection.weight")
    builder.add_float_output(GraphTensor.TEXT_EMBEDS, builder.apply_weight(states, projection))
    return builder


def _build_image_graph(builder: LayerBuilder) -> LayerBuilder:
    op = builder.op
    states = _VISION.apply_layer_norm(builder, _embed_image(builder), "pre_layernorm")
    states = _VISION.apply_layer_norm(builder, _VISION.apply_layers(builder, states), "post_layernorm")
    class_state, patches = op.Split(states, [1, _GRID_SIZE**2], axis=1, _outputs=2)
    patches = builder.apply_layer_norm(op.Mul(patches, class_state), "layer_norm", _VISION.epsilon)

    hidden = builder.contrib_op.Gelu(builder.apply_linear(patches, "box_head.dense0"))
    hidden = builder.contrib_op.Gelu(builder.apply_linear(hidden, "box_head.dense1"))
    box_weight, box_bias = builder.read_layer("box_head.dense2")
    box_logits = builder.apply_float_weight(hidden, box_weight, box_bias + _compute_box_priors())
    builder.add_float_output(GraphTensor.BOXES, op.Sigmoid(box_logits))

    class_embeds, shifts, scales = (
        builder.apply_float_weight(patches, *builder.read_layer(f"class_head.{name}"))
        for name in ("dense0", "logit_shift", "logit_scale")
    )
    builder.add_float_output(GraphTensor.CLASS_EMBEDS, class_embeds)
    builder.add_float_output(GraphTensor.LOGIT_SHIFTS, shifts)
    builder.add_float_output(GraphTensor.LOGIT_SCALES, op.Add(op.Elu(scales), builder.add_weight(1)))
    return builder


def _resize_pixels(builder: LayerBuilder) -> ir.Value:
    """Add the input of one image, and upscale it in floating point. Rounding to 8 bits would change many boxes."""
    op = builder.op
    pixels = builder.add_input(GraphTensor.PIXELS, ir.DataType.UINT8, [1, "height", "width", 3])
    channels = op.Transpose(op.Cast(pixels, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2])
    sizes = builder.add_constant([1, 3, LOCATOR.input_side, LOCATOR.input_side], np.int64)
    resized = op.Resize(channels, None, None, sizes, mode="cubic")
    clipped = op.Clip(resized, builder.add_constant(0, np.float32), builder.add_constant(255, np.float32))
    return op.Transpose(clipped, perm=[0, 2, 3, 1])


def _embed_image(builder: LayerBuilder) -> ir.Value:
    """Return the embeddings of the class token and the patches."""
    op = builder.op
    # CLIP's normalization, as a function of pixel values in [-1, 1], is folded into the patch convolution.
    mean = np.reshape(OPENAI_CLIP_MEAN, (3, 1, 1))
    std = np.reshape(OPENAI_CLIP_STD, (3, 1, 1))
    weight = builder.read_weight(f"{_VISION.name}.embeddings.patch_embedding.weight") / std
    patches = _VISION.embed_patches(
        builder, _resize_pixels(builder), LOCATOR.input_side, weight / 2, (weight * (0.5 - mean)).sum(axis=(1, 2, 3))
    )
    class_embedding = builder.add_weight(builder.read_weight(f"{_VISION.name}.embeddings.class_embedding"))
    class_tokens = builder.repeat_for_batch(class_embedding, patches)
    return _VISION.add_position_embeddings(builder, op.Concat(class_tokens, patches, axis=1))


def _compute_box_priors() -> np.ndarray:
    """Return the logits of each patch's default box, with shape (patch_count, 4) in cxcywh."""
    rows, columns = np.divmod(np.arange(_GRID_SIZE**2), _GRID_SIZE)
    sizes = np.ones_like(rows)
    boxes = np.stack([columns + 1, rows + 1, sizes, sizes], axis=1) / _GRID_SIZE
    return np.log(boxes + _LOGIT_EPSILON) - np.log1p(_LOGIT_EPSILON - boxes)
