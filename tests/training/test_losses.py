import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import GPT2LMHeadModel

from compro_cli.formats.manifests import ModelSize
from compro_cli.models.gpt2 import EOS_TOKEN_ID, load_tokenizer
from compro_cli.signals.collator import Collator
from compro_cli.training.batches import BatchBuilder
from compro_cli.training.frozen_gpt2 import FrozenGPT2
from compro_cli.training.losses import CaptionLoss


def compute_unpacked_losses(gpt2, prompt_embeds, token_ids):
    """Return transformers' cross-entropy of each of `token_ids` and of EOS, after one row's `prompt_embeds`."""
    labels = torch.tensor([*token_ids, EOS_TOKEN_ID])
    input_embeds = torch.cat([prompt_embeds, gpt2.transformer.wte(labels[None, :-1])], dim=1)
    logits = gpt2(inputs_embeds=input_embeds).logits[0, -len(labels) :]
    return functional.cross_entropy(logits, labels, reduction="none")


@pytest.mark.slow
@torch.no_grad()
def test_packed_losses_match_unpacked_losses(batch, starter_checkpoint, features, word_tokenizer):
    # With only one layer, an incorrect attention mask between prompt positions would not reach the outputs.
    gpt2 = GPT2LMHeadModel.from_pretrained(ModelSize.BASE.repository, revision=ModelSize.BASE.revision, n_layer=2)
    tokenizer = load_tokenizer(ModelSize.BASE)
    collator = Collator(starter_checkpoint.manifest.config)
    samples_by_row = []
    expected_token_losses = []
    expected_sample_losses = []
    for request, example in zip(batch.requests, batch.examples, strict=True):
        inputs = collator.collate_requests([request])
        prompt_embeds = starter_checkpoint.network(*map(torch.from_numpy, (features.matrix[inputs[0]], *inputs[1:])))
        token_ids = tokenizer.encode(f" {example.caption}")
        # These share all, none and part of the target's nodes. They are long enough to require several sequences.
        samples = [token_ids, list(range(1000, 1035)), token_ids[:2] + token_ids[:2]]
        samples_by_row.append(samples)
        expected_token_losses += compute_unpacked_losses(gpt2, prompt_embeds, token_ids).tolist()
        expected_sample_losses += [compute_unpacked_losses(gpt2, prompt_embeds, sample) for sample in samples]

    frozen_gpt2 = FrozenGPT2(gpt2.transformer, torch.device("cpu"), torch.float32)
    token_ids = torch.arange(EOS_TOKEN_ID + 1)
    caption_loss = CaptionLoss(starter_checkpoint.network, token_ids, frozen_gpt2, features)
    batch_builder = BatchBuilder(starter_checkpoint.manifest.config, word_tokenizer, token_ids.tolist())
    targets = batch_builder.build_targets(batch.inputs, batch.examples, samples_by_row)
    loss_terms = caption_loss.compute_losses(caption_loss.encode_prompts(batch.inputs), targets)

    np.testing.assert_allclose(loss_terms.token_losses, expected_token_losses, atol=2e-3)
    np.testing.assert_allclose(loss_terms.sample_losses, torch.cat(expected_sample_losses), atol=2e-3)
