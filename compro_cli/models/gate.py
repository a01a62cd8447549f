"""The gate, which predicts the region set that each generated token refers to."""

from torch import Tensor, nn

_KEY_DIM = 48
_EMBEDDING_SCALE = 2.0  # GPT-2's embeddings have a small norm, and AdamW's step size does not scale with it.


class Gate(nn.Module):
    """Scores tokens against region sets.

    The dot product of a token's query and a set's key is the logit that the token belongs to that set's phrase,
    relative to belonging to no phrase. The gate of Show, Control and Tell only advances a pointer to the next set;
    scoring every set allows a caption to skip one. The end of a content prompt resembles the embedding of its phrase,
    so prompts and tokens share `input_projection`.
    """

    def __init__(self, gpt2_hidden_size: int) -> None:
        super().__init__()
        # A few of GPT-2's channels are far larger than the others.
        self.state_norm = nn.BatchNorm1d(gpt2_hidden_size, affine=False)
        self.state_projection = nn.Linear(gpt2_hidden_size, _KEY_DIM)
        self.input_projection = nn.Linear(gpt2_hidden_size, _KEY_DIM, bias=False)

    def compute_keys(self, input_embeds: Tensor) -> Tensor:
        """Return a key for each of `input_embeds`. A set's key is that of the last position of its content prompt."""
        return self.input_projection(input_embeds * _EMBEDDING_SCALE)

    def compute_queries(self, input_embeds: Tensor, hidden_states: Tensor) -> Tensor:
        """Return a query for each token, from GPT-2's input and last hidden state, both (token_count, hidden_size)."""
        return self.compute_keys(input_embeds) + self.state_projection(self.state_norm(hidden_states)) / _KEY_DIM**0.5

    def fold_batch_norm(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return (input_weight, state_weight, bias), the gate in evaluation mode as an affine map.

        keys = input_embeds @ input_weight, and queries = keys + hidden_states @ state_weight + bias.
        """
        assert self.state_norm.running_var is not None
        state_scale = ((self.state_norm.running_var + self.state_norm.eps) * _KEY_DIM).sqrt()
        zeros = self.input_projection.weight.new_zeros(1, self.state_norm.num_features)
        input_weight = self.input_projection.weight.T * _EMBEDDING_SCALE
        state_weight = (self.state_projection.weight / state_scale).T
        bias = self.compute_queries(zeros, zeros)[0]
        return input_weight, state_weight, bias
