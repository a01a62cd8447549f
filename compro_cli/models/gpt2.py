"""The pretrained GPT-2 and its tokenizer."""

from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Model, PreTrainedTokenizerBase

from compro_cli.formats.manifests import ModelSize
from compro_cli.models.pretrained import download_model, translate_hub_errors

EOS_TOKEN_ID = 50256  # <|endoftext|> has the highest id, so it is last in any sorted vocabulary.


def _download_gpt2(size: ModelSize) -> Path:
    return download_model(size.repository, size.revision, ("tokenizer.json", "vocab.json", "merges.txt"))


def load_gpt2(size: ModelSize) -> GPT2Model:
    """Load the GPT-2 of `size` onto the CPU, with frozen weights."""
    with translate_hub_errors(size.repository):
        # gelu_pytorch_tanh equals the default activation, but runs one kernel instead of eight.
        model = GPT2Model.from_pretrained(
            _download_gpt2(size), activation_function="gelu_pytorch_tanh", use_cache=False
        )
    return model.requires_grad_(False)


def load_tokenizer(size: ModelSize) -> PreTrainedTokenizerBase:
    with translate_hub_errors(size.repository):
        return AutoTokenizer.from_pretrained(_download_gpt2(size))


def build_output_head(gpt2: GPT2Model, vocabulary: torch.Tensor) -> torch.Tensor:
    """Return the output weights of the token ids in `vocabulary`, shape (vocabulary_size, hidden_size)."""
    weights = gpt2.wte.weight[vocabulary]
    # Centering preserves the softmax, and moves the logits from about -100 to about 0, where they round less.
    return weights - weights.mean(dim=0)
