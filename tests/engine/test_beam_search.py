import numpy as np
import pytest
import torch
from transformers import GPT2LMHeadModel, LogitsProcessorList

from compro_cli.bundle_cache import load_bundle
from compro_cli.devices import has_nvidia_driver
from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig, LengthRule, Search
from compro_cli.formats.manifests import ModelSize
from compro_cli.models.gpt2 import EOS_TOKEN_ID, load_tokenizer
from compro_cli.signals.collator import Collator
from tests.engine.reference_rules import ReferenceLogitsProcessor


@pytest.fixture(scope="module")
def gpt2():
    return GPT2LMHeadModel.from_pretrained(ModelSize.BASE.repository)


def generate_outputs(engine, requests, **search_options):
    outputs = {}
    for batch in engine.generate_batches(requests, Search(**search_options)):
        outputs |= batch
    return [outputs[index].hypotheses[0] for index in range(len(requests))]


@torch.no_grad()
def encode_prompt(checkpoint, request):
    return checkpoint.network(*map(torch.from_numpy, Collator(checkpoint.manifest.config).collate_requests([request])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "beam_count"),
    [(LengthRule.WINDOW, 5), (LengthRule.PAPER, 5), (LengthRule.OFF, 3), (LengthRule.WINDOW, 1)],
)
def test_beam_search_matches_transformers(starter_engine, starter_checkpoint, gpt2, requests, rule, beam_count):
    tokenizer = load_tokenizer(ModelSize.BASE)
    length_levels = starter_checkpoint.manifest.config.length_levels
    expected = []
    for request in requests:
        processor = ReferenceLogitsProcessor(
            tokenizer, starter_checkpoint.vocabulary, rule, request.controls.length, length_levels, decay=0.85
        )
        prompt_embeds = encode_prompt(starter_checkpoint, request)
        (token_ids,) = gpt2.generate(
            inputs_embeds=prompt_embeds,
            attention_mask=torch.ones(prompt_embeds.shape[:2], dtype=torch.long),
            logits_processor=LogitsProcessorList([processor]),
            num_beams=beam_count,
            early_stopping=beam_count > 1,
            max_new_tokens=100,
            pad_token_id=EOS_TOKEN_ID,
        )
        assert token_ids[-1] == EOS_TOKEN_ID
        expected.append(tokenizer.decode(token_ids[:-1]).strip())
    outputs = generate_outputs(starter_engine, requests, beams=beam_count, length_rule=rule, decay=0.85)
    assert [output.text for output in outputs] == expected


@pytest.mark.slow
def test_avg_logprob_excludes_penalties_and_decay(starter_engine, starter_checkpoint, gpt2, requests):
    tokenizer = load_tokenizer(ModelSize.BASE)
    vocabulary = starter_checkpoint.vocabulary
    for request, output in zip(requests, generate_outputs(starter_engine, requests), strict=True):
        token_ids = torch.tensor([*tokenizer.encode(f" {output.text}"), EOS_TOKEN_ID])
        with torch.no_grad():
            token_embeds = gpt2.transformer.wte(token_ids[None, :-1])
            input_embeds = torch.cat([encode_prompt(starter_checkpoint, request), token_embeds], dim=1)
            logprobs = gpt2(inputs_embeds=input_embeds).logits[0, -len(token_ids) :, vocabulary].log_softmax(dim=-1)
        expected = logprobs[range(len(token_ids)), torch.searchsorted(vocabulary, token_ids)].mean()
        assert output.avg_logprob == pytest.approx(expected.item(), abs=1e-3)


def test_batched_outputs_match_single_outputs(one_layer_engine, requests):
    batched = generate_outputs(one_layer_engine, requests)
    for request, actual in zip(requests, batched, strict=True):
        (expected,) = generate_outputs(one_layer_engine, [request])
        assert (actual.text, actual.reached_max_words) == (expected.text, expected.reached_max_words)
        assert actual.avg_logprob == pytest.approx(expected.avg_logprob, abs=1e-4)
        if request.controls.regions:
            np.testing.assert_allclose(actual.gate_logits, expected.gate_logits, atol=1e-2)


@pytest.mark.slow
@pytest.mark.skipif(not has_nvidia_driver(), reason="needs a GPU")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("fp16", 0.05)])
def test_cuda_outputs_match_cpu_outputs(starter_bundle, starter_engine, requests, precision, tolerance):
    cuda_engine = load_engine(load_bundle("base"), EngineConfig.from_options("cuda", precision))
    pairs = zip(generate_outputs(cuda_engine, requests), generate_outputs(starter_engine, requests), strict=True)
    matching_pairs = [(actual, expected) for actual, expected in pairs if actual.text == expected.text]
    assert len(matching_pairs) >= len(requests) - 1  # Rounding may change one near tie.
    for actual, expected in matching_pairs:
        assert actual.avg_logprob == pytest.approx(expected.avg_logprob, abs=tolerance)
