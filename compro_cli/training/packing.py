"""Packs prompts and captions into GPT-2's input sequences, with prefix sharing and almost no padding.

Worker processes run this module, so it must not import torch.
"""

import math
from typing import NamedTuple

import numpy as np

_TARGET_SEQUENCE_LENGTH = 112  # Longer sequences need less padding, but more attention computation.
_LENGTH_MULTIPLE = 8  # CUDA's attention kernel would otherwise copy the mask in every layer, to align it.


class PrefixTree:
    """A prompt followed by its captions, in which captions with a common prefix share its nodes.

    The first `prompt_length` nodes are the prompt's positions, and the others are `token_ids`. They are numbered in
    depth-first order, so a node's descendants are the nodes that follow it, up to its entry in `subtree_ends`.
    """

    def __init__(self, prompt_length: int, captions: list[list[int]]) -> None:
        self.prompt_length = prompt_length
        self.token_ids: list[int] = []
        self.node_depths = list(range(prompt_length))
        # For each caption: the prompt's last node, then the node of each token.
        self.paths = [[prompt_length - 1] for _ in captions]
        child_nodes: dict[tuple[int, int], int] = {}
        subtree_ends: dict[int, int] = {}
        for caption, path in sorted(zip(captions, self.paths, strict=True)):
            for token_id in caption:
                node = child_nodes.setdefault((path[-1], token_id), len(self.node_depths))
                if node == len(self.node_depths):
                    self.node_depths.append(self.node_depths[path[-1]] + 1)
                    self.token_ids.append(token_id)
                path.append(node)
            subtree_ends |= dict.fromkeys(path[1:], self.node_count)
        self.subtree_ends = [self.node_count] * prompt_length + list(subtree_ends.values())

    @property
    def node_count(self) -> int:
        return len(self.node_depths)


class PackedSequences(NamedTuple):
    """Prefix trees in a grid of slots. Each array but `token_ids` has shape (sequence_count, sequence_length)."""

    token_ids: np.ndarray  # The tokens of all the trees.
    embedding_indices: np.ndarray  # Each slot's index into the flattened prompts followed by `token_ids`.
    position_ids: np.ndarray
    subtree_ends: np.ndarray  # The slots from this one up to that offset in its sequence attend to it.


def pack_trees(trees: list[PrefixTree], padded_prompt_length: int) -> tuple[PackedSequences, list[int]]:
    """Return the sequences of `trees`, and each tree's first slot in the flattened grid."""
    start_slots, grid_shape = _assign_slots(np.array([tree.node_count for tree in trees]))
    sequence_count, sequence_length = grid_shape
    embedding_indices = np.zeros(sequence_count * sequence_length, np.int64)
    position_ids = np.zeros_like(embedding_indices)
    subtree_ends = np.tile(np.arange(sequence_length) + 1, sequence_count)  # An unused slot attends only to itself.
    token_ids: list[int] = []
    for row_index, (tree, start_slot) in enumerate(zip(trees, start_slots, strict=True)):
        prompt_start = row_index * padded_prompt_length
        token_start = len(trees) * padded_prompt_length + len(token_ids)
        tree_slots = slice(start_slot, start_slot + tree.node_count)
        embedding_indices[tree_slots] = [
            *range(prompt_start, prompt_start + tree.prompt_length),
            *range(token_start, token_start + len(tree.token_ids)),
        ]
        position_ids[tree_slots] = tree.node_depths
        subtree_ends[tree_slots] = np.add(tree.subtree_ends, start_slot % sequence_length)
        token_ids += tree.token_ids
    grids = (array.reshape(grid_shape) for array in (embedding_indices, position_ids, subtree_ends))
    return PackedSequences(np.array(token_ids, np.int64), *grids), start_slots


def _assign_slots(node_counts: np.ndarray) -> tuple[list[int], tuple[int, int]]:
    """Return each tree's first slot in the flattened grid, and the grid's shape.

    Trees are assigned largest first, each to the shortest sequence, so that the sequences have similar lengths.
    """
    # Trees of similar size fill the sequences evenly only if each sequence gets the same number of them.
    trees_per_sequence = max(2, round(_TARGET_SEQUENCE_LENGTH / node_counts.mean()))
    sequence_count = math.ceil(len(node_counts) / trees_per_sequence)
    used_lengths = np.zeros(sequence_count, np.int64)
    sequence_indices = np.zeros_like(node_counts)
    offsets = np.zeros_like(node_counts)
    for tree_index in np.argsort(-node_counts, kind="stable"):
        sequence_index = used_lengths.argmin()
        sequence_indices[tree_index] = sequence_index
        offsets[tree_index] = used_lengths[sequence_index]
        used_lengths[sequence_index] += node_counts[tree_index]
    sequence_length = math.ceil(used_lengths.max() / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    return (sequence_indices * sequence_length + offsets).tolist(), (sequence_count, sequence_length)
