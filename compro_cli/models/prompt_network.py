"""ComPro's prompt generation network, which maps region features and learned queries to a GPT-2 prompt."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from compro_cli.formats.manifests import ModelConfig
from compro_cli.models.gate import Gate
from compro_cli.models.layers import EncoderBlock, build_mlp
from compro_cli.models.sorter import Sorter
from compro_cli.signals.collator import NO_NAME_TOKEN, PADDING_GROUP, REST_GROUP, Collator
from compro_cli.signals.regions import MAX_SETS

_EMBEDDING_STD = 0.1  # Approximately that of GPT-2's token embeddings.
_BOX_HIDDEN_SIZE = 64


class PromptNetwork(nn.Module):
    """A transformer encoder with two optional heads, `gate` and `sorter`.

    Every attribute that holds weights needs an entry in formats/weight_keys.py.
    """

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        hidden_size = config.hidden_size
        gpt2_hidden_size = config.size.hidden_size
        self.register_buffer("feature_mean", torch.zeros(config.feature_dim))
        self.register_buffer("feature_std", torch.ones(config.feature_dim))
        self.feature_dropout = nn.Dropout(dropout)
        self.region_mlp = build_mlp(config.feature_dim, config.region_hidden_size, hidden_size)
        self.box_mlp = build_mlp(4, _BOX_HIDDEN_SIZE, hidden_size) if config.use_geometry else None
        self.query_embeddings = nn.Embedding(Collator(config).query_count, hidden_size)
        self.name_projection = nn.Linear(gpt2_hidden_size, hidden_size, bias=False) if config.use_name_tokens else None
        self.segment_embeddings = nn.Embedding(MAX_SETS + 1, hidden_size) if config.use_segment_embeddings else None
        self.blocks = nn.ModuleList(
            EncoderBlock(hidden_size, config.head_count, dropout) for _ in range(config.layer_count)
        )
        self.norm = nn.LayerNorm(hidden_size)
        self.output_projection = nn.Linear(hidden_size, gpt2_hidden_size) if hidden_size != gpt2_hidden_size else None
        self._initialize_weights()
        self.gate = Gate(gpt2_hidden_size) if config.has_gate else None
        self.sorter = Sorter(config.feature_dim) if config.has_sorter else None

    def forward(
        self,
        features: Tensor,
        normalized_boxes: Tensor,
        region_group_ids: Tensor,
        query_ids: Tensor,
        query_group_ids: Tensor,
        name_token_ids: Tensor,
        token_embeddings: Tensor | None = None,
    ) -> Tensor:
        """Map the fields of PromptInputs to prompt embeddings, shape (row_count, prompt_length, gpt2_hidden_size).

        `token_embeddings` is GPT-2's embedding matrix. It may be omitted if no position has a name token.
        """
        query_states = self.query_embeddings(query_ids)
        name_embeds = None
        if self.name_projection is not None and token_embeddings is not None:
            name_embeds = functional.embedding(name_token_ids.clamp(min=0), token_embeddings).to(query_states.dtype)
            name_embeds = name_embeds * (name_token_ids != NO_NAME_TOKEN)[..., None]
            query_states = query_states + self.name_projection(name_embeds)
        features = self._standardize_features(features).to(query_states.dtype)
        region_states = self.region_mlp(self.feature_dropout(features))
        if self.box_mlp is not None:
            region_states = region_states + self.box_mlp(normalized_boxes * 4 - 2)
        hidden_states = torch.cat([region_states.to(query_states.dtype), query_states], dim=1)
        if self.segment_embeddings is not None:
            group_ids = torch.cat([region_group_ids, query_group_ids], dim=1)
            hidden_states = hidden_states + self.segment_embeddings(group_ids.clamp(min=REST_GROUP))
        attention_mask = self._build_attention_mask(region_group_ids, query_group_ids)
        for block in self.blocks[:-1]:
            hidden_states = block(hidden_states, attention_mask)
        # Only the query positions form the prompt, so the last block computes no output for the regions.
        query_states = self.norm(self.blocks[-1](hidden_states, attention_mask, region_group_ids.shape[1]))
        prompt_embeds = query_states if self.output_projection is None else self.output_projection(query_states)
        # GPT-2 also reads each name token's own embedding, so that it can copy a word that training never showed.
        return prompt_embeds if name_embeds is None else prompt_embeds + name_embeds

    def compute_position_logits(self, features: Tensor, normalized_boxes: Tensor, membership_mask: Tensor) -> Tensor:
        """Map the fields of SorterInputs to the sorter's logits, shape (row_count, set_count, MAX_SETS)."""
        assert self.sorter is not None
        return self.sorter(self._standardize_features(features), normalized_boxes, membership_mask)

    def _initialize_weights(self) -> None:
        nn.init.normal_(self.query_embeddings.weight, std=_EMBEDDING_STD)
        if self.segment_embeddings is not None:
            nn.init.normal_(self.segment_embeddings.weight, std=_EMBEDDING_STD / 5)
        if self.output_projection is not None:
            nn.init.normal_(self.output_projection.weight, std=_EMBEDDING_STD / self.config.hidden_size**0.5)

    def _standardize_features(self, features: Tensor) -> Tensor:
        return (features - self.feature_mean) / self.feature_std if self.config.standardize_features else features

    def _build_attention_mask(self, region_group_ids: Tensor, query_group_ids: Tensor) -> Tensor:
        """Return the signal-specific attention mask, shape (row_count, 1, position_count, position_count).

        A region attends to the regions of its set. A content prompt attends to those and to itself. A structure prompt
        attends to itself, every region and every content prompt. Only padding attends to padding.
        """
        group_ids = torch.cat([region_group_ids, query_group_ids], dim=1)
        is_prompt = torch.cat([torch.zeros_like(region_group_ids), torch.ones_like(query_group_ids)], dim=1) > 0
        # A target position (dimension 1) attends to source positions (dimension 2).
        target_group = group_ids[:, :, None]
        source_group = group_ids[:, None, :]
        target_is_prompt = is_prompt[:, :, None]
        source_is_prompt = is_prompt[:, None, :]
        within_group = (target_group == source_group) & (target_is_prompt | ~source_is_prompt)
        structure_to_content = (target_group < PADDING_GROUP) & (source_group >= REST_GROUP)
        attention_mask = within_group | structure_to_content
        if self.config.attention_mask_type == "none":
            attention_mask = attention_mask | (source_group != PADDING_GROUP)
        elif self.config.attention_mask_type == "no-content":
            target_is_content_prompt = target_is_prompt & (target_group >= REST_GROUP)
            attention_mask = attention_mask | (target_is_content_prompt & (source_group != PADDING_GROUP))
        return attention_mask[:, None]
