"""Initialization of a network from a checkpoint, possibly for another size of GPT-2, and weight interpolation."""

from copy import deepcopy

import torch
from torch import Tensor

from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import load_gpt2
from compro_cli.models.prompt_network import PromptNetwork


@torch.no_grad()
def transfer_weights_(network: PromptNetwork, checkpoint: Checkpoint) -> None:
    """Load the weights of `checkpoint` into `network`. A head that the checkpoint lacks keeps its initial weights."""
    # Each module of the copy that does not transfer is replaced by that of `network`, so loading can be strict.
    source_network = deepcopy(checkpoint.network)
    if checkpoint.manifest.config.size != network.config.size:
        _map_to_model_size_(network, checkpoint)
        source_network.output_projection = network.output_projection
        source_network.name_projection = network.name_projection
        source_network.gate = network.gate
    if source_network.gate is None or network.gate is None:
        source_network.gate = network.gate
    if source_network.sorter is None or network.sorter is None:
        source_network.sorter = network.sorter
    network.load_state_dict(source_network.state_dict())


@torch.no_grad()
def interpolate_weights(
    trained_network: PromptNetwork, initial_network: PromptNetwork, initial_weight_fraction: float
) -> PromptNetwork:
    """Return a copy of `trained_network` that is moved by `initial_weight_fraction` toward `initial_network`.

    This removes more of REINFORCE's noise than of its gain. The sorter is trained separately, and is not interpolated.
    """
    network = deepcopy(trained_network)
    sorter_parameters = set(network.sorter.parameters()) if network.sorter else set()
    for name, parameter in network.named_parameters():
        if parameter not in sorter_parameters:
            parameter.lerp_(initial_network.get_parameter(name), initial_weight_fraction)
    return network


def fit_similarity_transform(source_points: Tensor, target_points: Tensor) -> tuple[Tensor, Tensor]:
    """Return (matrix, offset) such that `matrix @ source + offset` approximates `target` for each pair of points.

    `matrix` is a scaled rotation. Least squares would fit token embeddings more closely, but it shrinks the directions
    in which they hardly vary, and prompts use those directions.
    """
    source_mean = source_points.mean(dim=0)
    target_mean = target_points.mean(dim=0)
    centered_source = source_points - source_mean
    centered_target = target_points - target_mean
    left_vectors, _, right_vectors = torch.linalg.svd(centered_target.T @ centered_source, full_matrices=False)
    matrix = left_vectors @ right_vectors * centered_target.norm() / centered_source.norm()
    return matrix, target_mean - matrix @ source_mean


def _map_to_model_size_(network: PromptNetwork, checkpoint: Checkpoint) -> None:
    """Set the weights of `network` that depend on GPT-2's embedding space, from those of `checkpoint`."""
    source_size = checkpoint.manifest.config.size
    source_embeddings = load_gpt2(source_size).wte.weight[checkpoint.vocabulary]
    target_embeddings = load_gpt2(network.config.size).wte.weight[checkpoint.vocabulary]
    matrix, offset = fit_similarity_transform(source_embeddings, target_embeddings)

    source_projection = checkpoint.network.output_projection
    source_weight = source_projection.weight if source_projection else torch.eye(source_size.hidden_size)
    source_bias = source_projection.bias if source_projection else torch.zeros(source_size.hidden_size)
    assert network.output_projection is not None  # `resolve_run_config` rejects a change of size without one.
    network.output_projection.weight.copy_(matrix @ source_weight)
    network.output_projection.bias.copy_(matrix @ source_bias + offset)

    if network.name_projection and checkpoint.network.name_projection:
        network.name_projection.weight.copy_(checkpoint.network.name_projection.weight @ matrix.pinverse())
    # The hidden states of two GPT-2 models are unrelated, so only the gate's input projection transfers.
    if network.gate and checkpoint.network.gate:
        network.gate.input_projection.weight.copy_(checkpoint.network.gate.input_projection.weight @ matrix.pinverse())
