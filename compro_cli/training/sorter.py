"""Training of the sorter. It does not depend on GPT-2, so it is trained separately, in seconds."""

import numpy as np
import torch
from torch import Tensor

from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.models.sorter import apply_sinkhorn
from compro_cli.models.torch_utils import seed_dropout, to_device
from compro_cli.progress import create_progress_bar
from compro_cli.signals.collator import Collator, SorterInputs
from compro_cli.training.config import TrainingConfig
from compro_cli.training.dataset import CaptionDataset, build_request
from compro_cli.training.device_features import DeviceFeatures

_BATCH_SIZE = 128


def train_sorter(
    network: PromptNetwork, dataset: CaptionDataset, features: DeviceFeatures, config: TrainingConfig
) -> None:
    """Train the sorter of `network`, if it has one, on the examples of `dataset` that have two or more region sets."""
    examples = [example for example in dataset.examples if len(example.region_sets) > 1]
    sorter = network.sorter
    if sorter is None or not examples or config.sorter_epoch_count == 0:
        return
    seed_dropout(config.seed, features.device)  # The state would otherwise depend on whether a bundle was exported.
    rng = np.random.default_rng(config.seed)
    example_order = np.concatenate([rng.permutation(len(examples)) for _ in range(config.sorter_epoch_count)])
    collator = Collator(network.config)
    optimizer = torch.optim.AdamW(sorter.parameters(), weight_decay=config.weight_decay)
    sorter.train()
    with create_progress_bar("training the sorter", "rows", len(example_order)) as progress_bar:
        for start in range(0, len(example_order), _BATCH_SIZE):
            requests = [build_request(examples[index]) for index in example_order[start : start + _BATCH_SIZE]]
            optimizer.zero_grad()
            _compute_sorter_loss(network, features, collator.collate_requests(requests).to_sorter_inputs()).backward()
            optimizer.param_groups[0]["lr"] = config.head_learning_rate * (1 - start / len(example_order))
            gradient_norm = torch.nn.utils.clip_grad_norm_(sorter.parameters(), torch.inf)
            if gradient_norm.isfinite():
                optimizer.step()
            progress_bar.update(len(requests))
    optimizer.zero_grad()


def _compute_sorter_loss(network: PromptNetwork, device_features: DeviceFeatures, inputs: SorterInputs) -> Tensor:
    """Return the mean negative log-probability of the identity permutation, which is the reference's order.

    The sorter is permutation-equivariant, so the input order does not reveal the target and needs no shuffling.
    """
    features = device_features.gather_features(inputs.features)
    normalized_boxes, membership_mask = (to_device(array, features.device) for array in inputs[1:])
    set_mask = membership_mask.sum(dim=2) > 0
    position_logits = network.compute_position_logits(features, normalized_boxes, membership_mask)
    log_assignment = apply_sinkhorn(position_logits, set_mask)
    return -log_assignment.diagonal(dim1=1, dim2=2)[set_mask].mean()
