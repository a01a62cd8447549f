"""The sorting network, which predicts the order in which a caption mentions the region sets."""

import torch
from torch import Tensor, nn

from compro_cli.models.layers import build_mlp
from compro_cli.signals.regions import MAX_SETS

_HIDDEN_SIZE = 64
_SET_GEOMETRY_DIM = 10
_PAIR_GEOMETRY_DIM = _SET_GEOMETRY_DIM + 2
_AREA_EPSILON = 1e-4
_SINKHORN_ITERATION_COUNT = 20
_MASKED_LOGIT = -1e4


class Sorter(nn.Module):
    """A permutation-equivariant network, so its prediction does not depend on the input order of the sets."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.feature_projection = nn.Sequential(
            nn.LayerNorm(feature_dim, elementwise_affine=False), nn.Dropout(0.3), nn.Linear(feature_dim, _HIDDEN_SIZE)
        )
        self.geometry_mlp = build_mlp(_SET_GEOMETRY_DIM, _HIDDEN_SIZE, _HIDDEN_SIZE)
        self.pair_mlp = build_mlp(2 * _HIDDEN_SIZE + _PAIR_GEOMETRY_DIM, 2 * _HIDDEN_SIZE, _HIDDEN_SIZE)
        self.position_head = build_mlp(2 * _HIDDEN_SIZE + 1, 2 * _HIDDEN_SIZE, MAX_SETS)

    def forward(self, features: Tensor, normalized_boxes: Tensor, membership_mask: Tensor) -> Tensor:
        """Return each set's logit for each position, shape (row_count, set_count, MAX_SETS).

        `membership_mask` has shape (row_count, set_count, region_count), and is 1 where the set contains the region.
        """
        set_sizes = membership_mask.sum(dim=2, keepdim=True)
        pooling_weights = membership_mask / set_sizes.clamp(min=1)
        set_mask = set_sizes.clamp(max=1)
        set_geometry = _compute_set_geometry(normalized_boxes, membership_mask, pooling_weights)
        set_states = self.feature_projection(pooling_weights @ features) + self.geometry_mlp(set_geometry * 4 - 2)

        # (row_count, set_count, set_count, channel_count): one entry for each ordered pair of sets.
        first_states, second_states = torch.broadcast_tensors(set_states[:, :, None], set_states[:, None])
        pair_geometry = _compute_pair_geometry(set_geometry[:, :, None], set_geometry[:, None])
        pair_states = self.pair_mlp(torch.cat([first_states, second_states, pair_geometry], dim=3))
        off_diagonal = 1 - torch.eye(membership_mask.shape[1], device=membership_mask.device)[..., None]
        pair_mask = set_mask[:, None] * off_diagonal

        context_states = (pair_states * pair_mask).sum(dim=2)
        scaled_set_count = set_mask.sum(dim=1, keepdim=True) * set_mask / 3
        return self.position_head(torch.cat([set_states, context_states, scaled_set_count], dim=2))


def apply_sinkhorn(position_logits: Tensor, set_mask: Tensor) -> Tensor:
    """Return the logarithm of a doubly stochastic assignment of sets to positions, (row_count, set_count, set_count).

    A set that is padding, for which `set_mask` is false, is assigned to its own index.
    """
    set_count = set_mask.shape[1]
    identity = torch.eye(set_count, dtype=torch.bool, device=position_logits.device)
    padding_logits = torch.where(identity, 0, _MASKED_LOGIT)
    logits = torch.where(set_mask[:, :, None] & set_mask[:, None], position_logits[..., :set_count], padding_logits)
    for _ in range(_SINKHORN_ITERATION_COUNT):
        logits = logits.log_softmax(dim=1).log_softmax(dim=2)
    return logits


def _compute_set_geometry(normalized_boxes: Tensor, membership_mask: Tensor, pooling_weights: Tensor) -> Tensor:
    """Return each set's enclosing box (4 values), mean box (4), mean square root of area (1) and 1 / size (1)."""
    # Coordinates are in [0, 1], so an offset of 1 excludes a non-member from the minimum and the maximum.
    non_member_offset = 1 - membership_mask[..., None]
    top_left = (normalized_boxes[:, None, :, :2] + non_member_offset).amin(dim=2).clamp(max=1)
    bottom_right = (normalized_boxes[:, None, :, 2:] - non_member_offset).amax(dim=2).clamp(min=0)
    box_means = pooling_weights @ torch.cat([normalized_boxes, _compute_box_area(normalized_boxes).sqrt()], dim=2)
    inverse_set_size = pooling_weights.amax(dim=2, keepdim=True)
    return torch.cat([top_left, bottom_right, box_means, inverse_set_size], dim=2)


def _compute_pair_geometry(first_geometry: Tensor, second_geometry: Tensor) -> Tensor:
    """Return the difference of two sets' geometries, and the fraction of each enclosing box that the other covers."""
    top_left = torch.maximum(first_geometry[..., :2], second_geometry[..., :2])
    bottom_right = torch.minimum(first_geometry[..., 2:4], second_geometry[..., 2:4])
    scaled_intersection = 2 * _compute_box_area(torch.cat([top_left, bottom_right], dim=3))
    first_coverage = scaled_intersection / (_compute_box_area(first_geometry) + _AREA_EPSILON)
    second_coverage = scaled_intersection / (_compute_box_area(second_geometry) + _AREA_EPSILON)
    return torch.cat([4 * (first_geometry - second_geometry), first_coverage, second_coverage], dim=3)


def _compute_box_area(boxes: Tensor) -> Tensor:
    side_lengths = (boxes[..., 2:4] - boxes[..., :2]).clamp(min=0)
    return side_lengths[..., :1] * side_lengths[..., 1:]
