"""Layers that the prompt network and the sorter share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class EncoderBlock(nn.Module):
    """A pre-norm transformer encoder block."""

    def __init__(self, hidden_size: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(hidden_size)
        self.query_projection = nn.Linear(hidden_size, hidden_size)
        self.key_projection = nn.Linear(hidden_size, hidden_size, bias=False)  # A bias would cancel in the softmax.
        self.value_projection = nn.Linear(hidden_size, hidden_size)
        self.output_projection = nn.Linear(hidden_size, hidden_size)
        self.mlp_norm = nn.LayerNorm(hidden_size)
        self.mlp = build_mlp(hidden_size, 2 * hidden_size, hidden_size)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, output_start: int | None = None) -> Tensor:
        """Return the new hidden states of the positions from `output_start` on, which attend to all positions."""
        normalized_states = self.attention_norm(hidden_states)
        query_inputs = normalized_states
        if output_start is not None:
            # Some torch versions cannot export a slice with a symbolic start.
            positions = torch.arange(output_start, hidden_states.shape[1], device=hidden_states.device)
            query_inputs = normalized_states.index_select(1, positions)
            hidden_states = hidden_states.index_select(1, positions)
            attention_mask = attention_mask.index_select(2, positions)
        queries = self._split_heads(self.query_projection(query_inputs))
        keys = self._split_heads(self.key_projection(normalized_states))
        values = self._split_heads(self.value_projection(normalized_states))
        head_outputs = functional.scaled_dot_product_attention(queries, keys, values, attention_mask)
        attention_output = self.output_projection(head_outputs.transpose(1, 2).flatten(2))
        hidden_states = hidden_states + self.dropout(attention_output)
        return hidden_states + self.dropout(self.mlp(self.mlp_norm(hidden_states)))

    def _split_heads(self, states: Tensor) -> Tensor:
        # (row_count, position_count, hidden_size) to (row_count, head_count, position_count, head_dim)
        return states.unflatten(2, (self.head_count, -1)).transpose(1, 2)


def build_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, output_size))
