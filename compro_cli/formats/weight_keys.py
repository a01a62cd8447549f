"""The keys under which a checkpoint stores its tensors, and their mapping to PromptNetwork's attribute paths.

The stored keys are part of the checkpoint format. To rename an attribute, change only the left column of the table.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")

VOCABULARY_KEY = "vocabulary"

# {attribute path: stored prefix}, where * is a block index.
_STORED_PREFIXES = {
    "feature_mean": "feature_mean",
    "feature_std": "feature_std",
    "region_mlp": "region_mlp",
    "box_mlp": "geometry",
    "query_embeddings": "variables",
    "name_projection": "name_projection",
    "segment_embeddings": "segments",
    "blocks.*.attention_norm": "blocks.*.attention_norm",
    "blocks.*.query_projection": "blocks.*.query",
    "blocks.*.key_projection": "blocks.*.key",
    "blocks.*.value_projection": "blocks.*.value",
    "blocks.*.output_projection": "blocks.*.output",
    "blocks.*.mlp_norm": "blocks.*.mlp_norm",
    "blocks.*.mlp": "blocks.*.mlp",
    "norm": "norm",
    "output_projection": "projection",
    "gate.state_norm": "gate.norm",
    "gate.state_projection": "gate.from_state",
    "gate.input_projection": "gate.from_input",
    "sorter.feature_projection": "sorter.looks",
    "sorter.geometry_mlp": "sorter.geometry",
    "sorter.pair_mlp": "sorter.pairs",
    "sorter.position_head": "sorter.places",
}
_ATTRIBUTE_PREFIXES = {stored_prefix: attribute_path for attribute_path, stored_prefix in _STORED_PREFIXES.items()}

# Only names that torch defines may follow a prefix: an nn.Sequential index, and the name of a parameter or buffer.
_KEY_PATTERN = re.compile(r"(.*?)((?:\.\d+)?(?:\.(?:weight|bias|running_mean|running_var|num_batches_tracked))?)")
_BLOCK_INDEX_PATTERN = re.compile(r"(?<=\.)\d+(?=\.)")


def map_to_stored_keys(state_dict: Mapping[str, Value]) -> dict[str, Value]:
    """Return `state_dict` with stored keys. Raise KeyError for an attribute that is missing from the table."""
    return {_replace_prefix(key, _STORED_PREFIXES): value for key, value in state_dict.items()}


def map_from_stored_keys(stored_tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Return `stored_tensors` as a state dict. Raise KeyError for a stored key that is missing from the table."""
    return {_replace_prefix(key, _ATTRIBUTE_PREFIXES): value for key, value in stored_tensors.items()}


def _replace_prefix(key: str, replacements: Mapping[str, str]) -> str:
    key_match = _KEY_PATTERN.fullmatch(key)
    if key_match:
        prefix, suffix = key_match.groups()
        replacement = replacements.get(_BLOCK_INDEX_PATTERN.sub("*", prefix))
        if replacement:
            for block_index in _BLOCK_INDEX_PATTERN.findall(prefix):
                replacement = replacement.replace("*", block_index, 1)
            return replacement + suffix
    raise KeyError(f"weight key {key!r} has no prefix in the table of {__name__}")
