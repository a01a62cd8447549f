"""The input and output tensors of a bundle's ONNX graphs. The exporter and the engine both import these names.

The values are stored in users' bundles and must not change. In the shapes, H is GPT-2's hidden size. The cache dtype
is float16 in the fp16 graphs and float32 in the others. Tensors marked "format 2" are absent from older bundles.
"""

from enum import StrEnum


class PromptTensor(StrEnum):
    """The prompt network."""

    FEATURES = "features"  # Format 1: float32 (rows, regions, feature_dim)
    FEATURE_TABLE = "feature_table"  # Format 2: cache dtype (all_regions, feature_dim), with each image once
    FEATURE_INDICES = "feature_indices"  # Format 2: int64 (rows, regions), indices into FEATURE_TABLE
    NORMALIZED_BOXES = "corners"  # float32 (rows, regions, 4): xyxy in [0, 1]
    REGION_GROUP_IDS = "region_groups"  # int64 (rows, regions): attention groups
    QUERY_IDS = "variables"  # int64 (rows, positions): indices of learned query embeddings
    QUERY_GROUP_IDS = "variable_groups"  # int64 (rows, positions): attention groups
    NAME_TOKEN_IDS = "name_token_ids"  # Format 2: int64 (rows, positions), -1 where there is no name token
    TOKEN_EMBEDDINGS = "token_embeddings"  # Format 2: float32 (tokens, H), the bundle's embeddings file

    PROMPT_EMBEDS = "prompt"  # Output: float32 (rows, positions, H)


class SorterTensor(StrEnum):
    """The sorting network, which orders unordered region sets."""

    FEATURES = "features"  # float32 (rows, regions, feature_dim)
    NORMALIZED_BOXES = "corners"  # float32 (rows, regions, 4)
    MEMBERSHIP_MASK = "members"  # float32 (rows, sets, regions): 1 where the region is in the set

    POSITION_LOGITS = "places"  # Output: float32 (rows, sets, MAX_SETS)


class DecoderTensor(StrEnum):
    """GPT-2. Prefill passes PROMPT_EMBEDS and an empty INPUT_IDS, and a decode step passes the reverse.

    In format 2, fp16 has one graph for each, and a graph has only the tensors that it uses.
    """

    PROMPT_EMBEDS = "prompt"  # float32 (rows, positions or 0, H)
    INPUT_IDS = "tokens"  # int64 (rows, 0 or positions): indices into the bundle's tokens
    POSITION_IDS = "positions"  # int64 (rows, positions)
    ATTENTION_MASK = "visible"  # bool (rows, 1, positions, slots)
    CACHE_POSITION = "write_at"  # int64 (rows,): the cache slot of the first new position
    LOGITS_INDICES = "tips"  # int64 (rows, beams): the positions that predict a token, in the flattened batch
    LOGITS_ATTENTION_MASK = "tips_visible"  # bool (rows, 1, beams, slots): ATTENTION_MASK at those positions
    LOGIT_BIAS_TABLE = "bans"  # float32 (biases, vocabulary): 0 for an allowed token, -inf for a banned one
    LOGIT_BIAS_INDEX = "ban_list"  # int64 (rows, beams): each beam's row of LOGIT_BIAS_TABLE
    TOP_K = "top"  # int64 (1,)
    TOKEN_EMBEDDINGS = "token_embeddings"  # Format 2: float32 (tokens, H), the bundle's embeddings file
    FORCED_TOKEN_IDS = "forced_token_ids"  # Format 2: int64 (rows, beams), tokens to score even outside the vocabulary

    TOP_LOGPROBS = "logprobs"  # Output: float32 (rows, beams, top_k)
    TOP_TOKEN_IDS = "candidates"  # Output: int64 (rows, beams, top_k)
    EOS_LOGPROB = "stop"  # Output: float32 (rows, beams)
    FORCED_LOGPROB = "forced_logprob"  # Format 2 output: float32 (rows, beams), normalized over the vocabulary
    GATE_QUERIES = "queries"  # Output, with a gate: float32 (rows, beams, gate_size)
    GATE_KEYS = "keys"  # Output, with a gate: float32 (rows, positions, gate_size)


# The decoder's KV cache is one input and one output per tensor, named by a prefix and an index: cache dtype
# (rows, slots, H). Index 2 * layer holds that layer's keys, and the next its values. Both names share one buffer.
# A prefill graph without these inputs allocates the cache.
PAST_KEY_VALUES_PREFIX = "cache_"
PRESENT_KEY_VALUES_PREFIX = "updated_"


class CacheGatherTensor(StrEnum):
    """The graph that compacts the KV cache on the device. In format 2, the cache's names end with `_` and an index."""

    CACHE = "cache"  # cache dtype (old_rows, old_slots, H)
    SLOT_INDICES = "slots"  # int64 (rows, slots): indices into the flattened (old_rows * old_slots)

    GATHERED_CACHE = "regrouped"  # Output: cache dtype (rows, slots, H)
