from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from compro_cli.export.verification import build_example_inputs

from compro_cli.bundle_cache import load_bundle
from compro_cli.devices import CPU
from compro_cli.engine.model_runner import LogitsQuery, ModelRunner
from compro_cli.errors import ComproError
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.graph_io import DecoderTensor
from compro_cli.formats.manifests import ModelSize, Precision
from compro_cli.models.gpt2 import load_gpt2, load_tokenizer
from compro_cli.signals.collator import Collator

RARE_TOKEN_ID = 50000  # Outside the starters' vocabulary.


def create_runner(bundle, precision):
    return ModelRunner(bundle, CPU, precision, np.zeros((1, len(bundle.load_vocabulary())), np.float32))


def encode_prompts(runner, inputs):
    features, inputs = inputs.split_features()
    return runner.encode_prompts(inputs, runner.load_features(features.astype(runner.feature_dtype)))


@pytest.mark.parametrize("set_counts", [(0,), (1,), (20, 0, 3, 7)])
def test_encode_prompts_matches_torch(one_layer_bundle, starter_checkpoint, set_counts):
    bundle = Bundle.load(one_layer_bundle)
    inputs = build_example_inputs(starter_checkpoint, set_counts)
    with torch.no_grad():
        expected = starter_checkpoint.network(
            *map(torch.from_numpy, inputs), torch.from_numpy(np.load(bundle.token_embeddings_path))
        )
    actual = encode_prompts(create_runner(bundle, Precision.FP32), inputs)
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-4)


def test_model_runner_rejects_graph_without_gate_outputs(one_layer_bundle, tmp_path):
    bundle = Bundle.load(one_layer_bundle)
    edited_bundle = replace(bundle, directory=tmp_path)
    for path in one_layer_bundle.iterdir():
        (tmp_path / path.name).hardlink_to(path)
    graph_path = edited_bundle.get_decoder_graph_path(Precision.FP32)
    model = onnx.load(graph_path, load_external_data=False)
    model.graph.output.remove(next(value for value in model.graph.output if value.name == DecoderTensor.GATE_KEYS))
    graph_path.unlink()
    graph_path.write_bytes(model.SerializeToString())
    with pytest.raises(ComproError, match="has no output keys"):
        create_runner(edited_bundle, Precision.FP32)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [(Precision.FP32, 1e-3), (Precision.FP16, 0.1)])
def test_shared_kv_cache_matches_torch(starter_bundle, starter_checkpoint, precision, tolerance):
    """The beams have random parents, the cache fills up, and one row is dropped."""
    rng = np.random.default_rng(0)
    beam_count = 3
    gpt2 = load_gpt2(ModelSize.BASE)
    embeddings = gpt2.wte.weight[starter_checkpoint.vocabulary]
    runner = create_runner(load_bundle("base"), precision)
    inputs = build_example_inputs(starter_checkpoint, (3, 1, 0))
    prompt_embeds = encode_prompts(runner, inputs)
    lengths = inputs.prompt_lengths
    cache, output = runner.run_prefill(
        prompt_embeds, lengths, beam_count, 8, LogitsQuery(np.zeros((3, 1), np.int64), beam_count)
    )
    sequences = [[torch.tensor(prompt[:length])] for prompt, length in zip(prompt_embeds.numpy(), lengths, strict=True)]
    for step in range(14):
        beam_indices = rng.integers(len(sequences[0]), size=(len(sequences), beam_count))
        input_ids = output.top_token_ids[np.arange(len(sequences))[:, None], beam_indices, np.arange(beam_count)]
        sequences = [
            [
                torch.cat([beams[beam], gpt2.wte.weight[token_id, None]])
                for beam, token_id in zip(*selection, strict=True)
            ]
            for beams, *selection in zip(sequences, beam_indices, input_ids, strict=True)
        ]
        if step == 12:
            runner.cache_allocator.compact_cache(cache, np.array([0, 2]))
            sequences = sequences[::2]
            beam_indices = beam_indices[::2]
            input_ids = input_ids[::2]
        output = runner.run_decode_step(
            cache,
            beam_indices,
            input_ids,
            LogitsQuery(np.zeros_like(input_ids), beam_count, np.full_like(input_ids, RARE_TOKEN_ID)),
        )
    for row, beams in enumerate(sequences):
        states = gpt2(inputs_embeds=torch.stack(beams)).last_hidden_state[:, -1]
        logprobs = (states @ embeddings.T).log_softmax(-1)
        forced_logprobs = states @ gpt2.wte.weight[RARE_TOKEN_ID] - (states @ embeddings.T).logsumexp(-1)
        np.testing.assert_allclose(output.forced_logprob[row], forced_logprobs, atol=tolerance)
        np.testing.assert_allclose(output.top_logprobs[row], logprobs.topk(beam_count).values, atol=tolerance)
        np.testing.assert_allclose(output.eos_logprob[row], logprobs[:, -1], atol=tolerance)


def compute_teacher_forced_logprobs(bundle, precision, requests, token_ids):
    """Return the log-probabilities of the whole vocabulary before each of `token_ids`, shape (steps, rows, tokens)."""
    runner = create_runner(bundle, precision)
    vocabulary_size = len(bundle.load_vocabulary())
    inputs = Collator(bundle.config).collate_requests(requests)
    zeros = np.zeros((len(requests), 1), np.int64)
    query = LogitsQuery(zeros, vocabulary_size)
    cache, output = runner.run_prefill(encode_prompts(runner, inputs), inputs.prompt_lengths, 1, 8, query)
    outputs = [
        output,
        *(runner.run_decode_step(cache, zeros, zeros + token_id, query) for token_id in token_ids),
    ]
    return np.stack([np.take_along_axis(step.top_logprobs, step.top_token_ids.argsort(), 2)[:, 0] for step in outputs])


@pytest.mark.slow
def test_int8_logprobs_are_close_to_fp32_and_independent_of_batch(starter_bundle, requests):
    bundle = load_bundle("base")
    token_ids = load_tokenizer(ModelSize.BASE).encode(" A man in a black coat is holding a camera")
    fp32 = compute_teacher_forced_logprobs(bundle, Precision.FP32, requests, token_ids)
    int8 = compute_teacher_forced_logprobs(bundle, Precision.INT8, requests, token_ids)
    int8_single = compute_teacher_forced_logprobs(bundle, Precision.INT8, requests[:1], token_ids)
    kl_divergences = (np.exp(fp32) * (fp32 - int8)).sum(axis=2)
    assert kl_divergences.mean() < 0.02
    assert (np.exp(int8_single) * (int8_single - int8[:, :1])).sum(axis=2).mean() < 0.02
