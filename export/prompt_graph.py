"""Exports the prompt network and the sorting network to ONNX."""

import copy
import logging
import warnings
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript.optimizer import optimize

from compro_cli.formats.graph_io import PromptTensor, SorterTensor
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.signals.collator import PromptInputs, SorterInputs

_ROWS = torch.export.Dim("rows")
_REGIONS = torch.export.Dim("regions")
_REGION_AXES = {0: _ROWS, 1: _REGIONS}
_POSITION_AXES = {0: _ROWS, 1: torch.export.Dim("positions")}
_MEMBERSHIP_AXES = {0: _ROWS, 1: torch.export.Dim("sets"), 2: _REGIONS}
_MAX_FOLDED_SIZE = 1 << 30  # Large enough that constant folding also transposes the weights.


class _SorterModule(torch.nn.Module):
    """Exposes `PromptNetwork.compute_position_logits` as `forward`, which is what torch exports."""

    def __init__(self, network: PromptNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: torch.Tensor, boxes: torch.Tensor, membership_mask: torch.Tensor) -> torch.Tensor:
        return self.network.compute_position_logits(features, boxes, membership_mask)


class _PromptModule(torch.nn.Module):
    """Runs a copy of `network` in `dtype`, on the features of a table."""

    def __init__(self, network: PromptNetwork, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).to(dtype)
        # Standardizing must not round a small std.
        self.network.feature_mean = network.feature_mean
        self.network.feature_std = network.feature_std

    def forward(
        self, feature_table: torch.Tensor, feature_indices: torch.Tensor, boxes: torch.Tensor, *inputs: torch.Tensor
    ) -> torch.Tensor:
        features = torch.nn.functional.embedding(feature_indices, feature_table)
        return self.network(features, boxes.to(feature_table.dtype), *inputs).float()


def build_prompt_graph(
    network: PromptNetwork, example: PromptInputs, token_embeddings: torch.Tensor, dtype: torch.dtype
) -> ir.Model:
    features, example = example.split_features()
    inputs = {
        PromptTensor.FEATURE_TABLE: torch.from_numpy(features).to(dtype).numpy(),
        **example.to_graph_inputs(),
        PromptTensor.TOKEN_EMBEDDINGS: token_embeddings.numpy(),
    }
    variadic_shapes = (_REGION_AXES, _POSITION_AXES, _POSITION_AXES, _POSITION_AXES, None)
    dynamic_shapes = ({0: torch.export.Dim("all_regions")}, _REGION_AXES, _REGION_AXES, variadic_shapes)
    return _export_module(_PromptModule(network, dtype).eval(), inputs, PromptTensor.PROMPT_EMBEDS, dynamic_shapes)


def build_sorter_graph(network: PromptNetwork, example: SorterInputs) -> ir.Model:
    module = _SorterModule(network).eval()
    dynamic_shapes = (_REGION_AXES, _REGION_AXES, _MEMBERSHIP_AXES)
    return _export_module(module, example.to_graph_inputs(), SorterTensor.POSITION_LOGITS, dynamic_shapes)


def _export_module(
    module: torch.nn.Module, inputs: dict[str, np.ndarray], output_name: str, dynamic_shapes: tuple[Any, ...]
) -> ir.Model:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns about each missing torchvision operator.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            tuple(torch.from_numpy(array).contiguous() for array in inputs.values()),
            input_names=list(map(str, inputs)),
            output_names=[str(output_name)],
            dynamic_shapes=dynamic_shapes,
            opset_version=23,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return optimize(program.model, input_size_limit=_MAX_FOLDED_SIZE, output_size_limit=_MAX_FOLDED_SIZE)
