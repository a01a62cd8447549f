"""int8 versions of GPT-2's frozen linear layers, which are about twice as fast as floating point on an x86 CPU.

No weight needs a gradient, so the backward pass is also a product of rows with a matrix that is quantized once.
The products use torch's undocumented oneDNN operators, so check `probe_int8_support` before quantizing a model.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2Model
from transformers.pytorch_utils import Conv1D

from compro_cli.devices import has_vnni
from compro_cli.progress import log

_MAX_MAGNITUDE = 126  # One less than int8's maximum, because a division in bfloat16 can round up.
_MAX_WEIGHT_MAGNITUDE_WITHOUT_VNNI = 63  # Such CPUs add pairs of products in 16 bits, which would saturate.
_ZERO_POINT = 128  # oneDNN's fast kernel requires unsigned inputs. Signed ones use a kernel that takes minutes.
_PROBE_SIZE = 64
_MAX_PROBE_ERROR = 0.1


@cache
def probe_int8_support(output_dtype: torch.dtype) -> bool:
    """Return whether this torch computes a correct int8 product in `output_dtype`. If not, log one warning."""
    # A separate generator leaves the global RNG state unchanged.
    inputs, weight = torch.randn(2, _PROBE_SIZE, _PROBE_SIZE, generator=torch.Generator().manual_seed(0))
    expected = inputs @ weight
    try:
        actual = _QuantizedMatrix(weight, output_dtype).multiply_rows(inputs)
        relative_error = float((actual - expected).norm() / expected.norm())
    except (AttributeError, RuntimeError, TypeError) as error:
        reason = repr(error)
    else:
        if relative_error < _MAX_PROBE_ERROR:
            return True
        reason = f"relative error {relative_error:.2f}; expected less than {_MAX_PROBE_ERROR}"
    log.warning(
        "training in floating point, because the int8 operators of torch %s failed (%s); --set int8=false skips them",
        torch.__version__,
        reason,
    )
    return False


def quantize_linear_layers_(gpt2: GPT2Model, output_dtype: torch.dtype) -> None:
    """Replace the linear layers of `gpt2`, in place, with int8 layers that return `output_dtype`."""
    for name, module in list(gpt2.named_modules()):
        if isinstance(module, Conv1D):
            gpt2.set_submodule(name, _Int8Linear(module, output_dtype))


def _quantize_rows(rows: Tensor, max_magnitude: int) -> tuple[Tensor, Tensor]:
    """Return `rows` as int8 values within ±`max_magnitude`, and their scales, shape (row_count, 1)."""
    scales = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-20) / max_magnitude
    return (rows / scales).round_().to(torch.int8), scales


class _QuantizedMatrix:
    """A matrix of shape (input_size, output_size), quantized per column and packed for oneDNN."""

    def __init__(self, matrix: Tensor, output_dtype: torch.dtype) -> None:
        max_magnitude = _MAX_MAGNITUDE if has_vnni() else _MAX_WEIGHT_MAGNITUDE_WITHOUT_VNNI
        columns, column_scales = _quantize_rows(matrix.T.contiguous(), max_magnitude)
        self._packed_weight = torch.ops.onednn.qlinear_prepack(columns, None)
        self._weight_scales = column_scales[:, 0]
        self._weight_zero_points = torch.zeros(len(column_scales), dtype=torch.int64)
        self._output_dtype = output_dtype

    def multiply_rows(self, inputs: Tensor) -> Tensor:
        """Return `inputs @ matrix`, with a separate quantization scale for each row of `inputs`."""
        signed_rows, row_scales = _quantize_rows(inputs.flatten(0, -2).to(self._output_dtype), _MAX_MAGNITUDE)
        unsigned_rows = signed_rows.view(torch.uint8).add_(_ZERO_POINT)
        product = torch.ops.onednn.qlinear_pointwise(
            unsigned_rows,
            1.0,  # Input scale. The operator accepts only one, so `row_scales` is applied to the product.
            _ZERO_POINT,
            self._packed_weight,
            self._weight_scales,
            self._weight_zero_points,
            None,  # Bias.
            1.0,  # Output scale.
            0,  # Output zero point.
            self._output_dtype,
            "none",  # The fused activation, followed by its arguments and its algorithm.
            [],
            "",
        )
        return product.mul_(row_scales).unflatten(0, inputs.shape[:-1])


class _Int8MatMul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: _QuantizedMatrix, transposed_weight: _QuantizedMatrix) -> Tensor:
        context.transposed_weight = transposed_weight
        return weight.multiply_rows(inputs)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed_weight.multiply_rows(output_gradients[0]), None, None


class _Int8Linear(nn.Module):
    def __init__(self, layer: Conv1D, output_dtype: torch.dtype) -> None:
        super().__init__()
        self._weight = _QuantizedMatrix(layer.weight, output_dtype)
        self._transposed_weight = _QuantizedMatrix(layer.weight.T, output_dtype)
        self._bias = layer.bias.to(output_dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return _Int8MatMul.apply(inputs, self._weight, self._transposed_weight) + self._bias
