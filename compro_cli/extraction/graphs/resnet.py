"""DETR's ResNet-50 backbone.

In int8, activations have fixed scales, so an image's result does not depend on the other images of its batch. The
scales come from packaged ranges, which `python -m tests.calibrate_detector` measures.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
import safetensors.numpy

from compro_cli.assets import DETECTOR_RANGES
from compro_cli.devices import has_amx
from compro_cli.extraction.config import DETECTOR, GraphTensor
from compro_cli.extraction.graphs.layers import LayerBuilder
from compro_cli.onnx_graphs.quantization import quantize_weight

_KEY_PREFIX = "model.backbone.conv_encoder.model"
_BLOCK_COUNTS = (3, 4, 6, 3)
_BATCH_NORM_EPSILON = 1e-5
_MAX_QUANTIZED_BIAS = 1 << 24
_MIN_AMX_INPUT_SIZE = 256
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406]) * 255
_IMAGENET_STD = np.array([0.229, 0.224, 0.225]) * 255
_POOLING_ATTRIBUTES = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}

_Tensor = TypeVar("_Tensor")


class _ResNet(Generic[_Tensor]):
    """The architecture. Subclasses implement its operations for one representation of activations."""

    def __init__(self, builder: LayerBuilder) -> None:
        self._builder = builder

    def encode_pixels(self) -> ir.Value:
        """Add the pixel input, and return the feature map with shape (image_count, position_count, channel_count)."""
        builder = self._builder
        op = builder.op
        side = DETECTOR.input_side
        pixels = builder.add_input(GraphTensor.PIXELS, ir.DataType.UINT8, ["images", side, side, 3])
        # Broadcasting along a whole row is faster on the CPU than along its three channels.
        centered = op.Sub(op.Cast(pixels, to=builder.dtype), builder.add_weight(np.tile(_IMAGENET_MEAN, (side, 1))))
        normalized = op.Mul(centered, builder.add_weight(np.tile(1 / _IMAGENET_STD, (side, 1))))
        hidden = self._apply_max_pool(
            self._apply_convolution(self._convert_input(normalized), "conv1", "bn1", stride=2)
        )
        for stage, block_count in enumerate(_BLOCK_COUNTS, start=1):
            for index in range(block_count):
                stride = 2 if stage > 1 and index == 0 else 1
                hidden = self._apply_block(hidden, f"layer{stage}.{index}", stride, has_projection=index == 0)
        return op.Reshape(self._convert_output(hidden), [0, DETECTOR.grid_size**2, -1])

    def _apply_block(self, inputs: _Tensor, name: str, stride: int, has_projection: bool) -> _Tensor:
        hidden = self._apply_convolution(inputs, f"{name}.conv1", f"{name}.bn1")
        hidden = self._apply_convolution(hidden, f"{name}.conv2", f"{name}.bn2", stride)
        hidden = self._apply_convolution(hidden, f"{name}.conv3", f"{name}.bn3", has_relu=False)
        if has_projection:
            inputs = self._apply_convolution(
                inputs, f"{name}.downsample.0", f"{name}.downsample.1", stride, has_relu=False
            )
        return self._add_residual(hidden, inputs, name)

    def _read_convolution(self, name: str, norm_name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the bias of the convolution `name`, with its batch normalization folded in."""
        gain, bias, mean, variance = (
            self._builder.read_weight(f"{_KEY_PREFIX}.{norm_name}.{key}")
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        scales = gain / np.sqrt(variance + _BATCH_NORM_EPSILON)
        weight = self._builder.read_weight(f"{_KEY_PREFIX}.{name}.weight")
        return weight * scales[:, None, None, None], bias - mean * scales

    def _convert_input(self, values: ir.Value) -> _Tensor:
        """Convert float `values`, which have their channels last."""
        raise NotImplementedError

    def _convert_output(self, tensor: _Tensor) -> ir.Value:
        """Convert `tensor` to float values with their channels last."""
        raise NotImplementedError

    def _apply_convolution(
        self, inputs: _Tensor, name: str, norm_name: str, stride: int = 1, has_relu: bool = True
    ) -> _Tensor:
        raise NotImplementedError

    def _apply_max_pool(self, inputs: _Tensor) -> _Tensor:
        raise NotImplementedError

    def _add_residual(self, inputs: _Tensor, residual: _Tensor, name: str) -> _Tensor:
        """Return the ReLU of the sum, which is the output of the block `name`."""
        raise NotImplementedError


class FloatResNet(_ResNet[ir.Value]):
    """Activations have their channels first. `activations` has the output of each convolution and block, by name."""

    def __init__(self, builder: LayerBuilder) -> None:
        super().__init__(builder)
        self.activations: dict[str, ir.Value] = {}

    def _convert_input(self, values: ir.Value) -> ir.Value:
        return self._builder.op.Transpose(values, perm=[0, 3, 1, 2])

    def _convert_output(self, tensor: ir.Value) -> ir.Value:
        return self._builder.op.Transpose(tensor, perm=[0, 2, 3, 1])

    def _apply_convolution(
        self, inputs: ir.Value, name: str, norm_name: str, stride: int = 1, has_relu: bool = True
    ) -> ir.Value:
        builder = self._builder
        weight, bias = self._read_convolution(name, norm_name)
        attributes = _get_convolution_attributes(weight, stride)
        outputs = builder.op.Conv(inputs, builder.add_weight(weight), builder.add_weight(bias), **attributes)
        self.activations[name] = builder.op.Relu(outputs) if has_relu else outputs
        return self.activations[name]

    def _apply_max_pool(self, inputs: ir.Value) -> ir.Value:
        return self._builder.op.MaxPool(inputs, **_POOLING_ATTRIBUTES)

    def _add_residual(self, inputs: ir.Value, residual: ir.Value, name: str) -> ir.Value:
        self.activations[name] = self._builder.op.Relu(self._builder.op.Add(inputs, residual))
        return self.activations[name]


class _QuantizedTensor(NamedTuple):
    values: ir.Value  # uint8, with the channels last.
    scale: float
    zero_point: int  # If it is 0, the conversion to uint8 is also a ReLU.


class QuantizedResNet(_ResNet[_QuantizedTensor]):
    def __init__(self, builder: LayerBuilder) -> None:
        super().__init__(builder)
        self._ranges = safetensors.numpy.load_file(DETECTOR_RANGES)

    def _convert_input(self, values: ir.Value) -> _QuantizedTensor:
        scale, zero_point = _compute_quantization(
            (-_IMAGENET_MEAN / _IMAGENET_STD).min(), ((255 - _IMAGENET_MEAN) / _IMAGENET_STD).max()
        )
        quantized = self._builder.op.QuantizeLinear(values, *self._add_quantization(scale, zero_point))
        return _QuantizedTensor(quantized, scale, zero_point)

    def _convert_output(self, tensor: _QuantizedTensor) -> ir.Value:
        return self._builder.op.DequantizeLinear(*self._list_operands(tensor))

    def _apply_convolution(
        self, inputs: _QuantizedTensor, name: str, norm_name: str, stride: int = 1, has_relu: bool = True
    ) -> _QuantizedTensor:
        builder = self._builder
        weight, bias = self._read_convolution(name, norm_name)
        # The weights of some channels are nearly zero. With their own scale, the bias would overflow int32.
        quantized_weight, weight_scales = quantize_weight(weight, abs(bias) / (inputs.scale * _MAX_QUANTIZED_BIAS))
        scale, zero_point = _compute_quantization(*self._ranges[name])
        # onnxruntime's kernel for weights with a zero point of 0 is its fastest, except that it does not use AMX. The
        # general kernel does, and is then up to three times faster for long dot products. Their results are equal.
        weight_zero_point = int(has_amx() and weight[0].size >= _MIN_AMX_INPUT_SIZE)
        outputs = builder.contrib_op.QLinearConv(
            *self._list_operands(inputs),
            builder.add_constant(quantized_weight + weight_zero_point, np.int8),
            builder.add_weight(weight_scales),
            builder.add_constant(weight_zero_point, np.int8),
            *self._add_quantization(scale, zero_point),
            builder.add_constant(np.rint(bias / (inputs.scale * weight_scales)), np.int32),
            channels_last=1,
            **_get_convolution_attributes(weight, stride),
        )
        return _QuantizedTensor(outputs, scale, zero_point)

    def _apply_max_pool(self, inputs: _QuantizedTensor) -> _QuantizedTensor:
        return inputs._replace(values=self._builder.contrib_op.NhwcMaxPool(inputs.values, **_POOLING_ATTRIBUTES))

    def _add_residual(self, inputs: _QuantizedTensor, residual: _QuantizedTensor, name: str) -> _QuantizedTensor:
        scale, zero_point = _compute_quantization(*self._ranges[name])
        outputs = self._builder.contrib_op.QLinearAdd(
            *self._list_operands(inputs), *self._list_operands(residual), *self._add_quantization(scale, zero_point)
        )
        return _QuantizedTensor(outputs, scale, zero_point)

    def _list_operands(self, tensor: _QuantizedTensor) -> list[ir.Value]:
        return [tensor.values, *self._add_quantization(tensor.scale, tensor.zero_point)]

    def _add_quantization(self, scale: float, zero_point: int) -> list[ir.Value]:
        return [self._builder.add_weight(scale), self._builder.add_constant(zero_point, np.uint8)]


def _get_convolution_attributes(weight: np.ndarray, stride: int) -> dict[str, list[int]]:
    return {"strides": [stride] * 2, "pads": [weight.shape[-1] // 2] * 4}


def _compute_quantization(minimum: float, maximum: float) -> tuple[float, int]:
    """Return the scale and the zero point that map the range from `minimum` to `maximum` onto uint8."""
    scale = float(maximum - minimum) / 255
    return scale, round(-minimum / scale)
