"""Verifies a bundle against the torch models from which it was exported."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from transformers import GPT2Model

from compro_cli.devices import CPU
from compro_cli.engine.model_runner import LogitsQuery, ModelRunner
from compro_cli.engine.session import SessionConfig
from compro_cli.errors import ComproError
from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import Precision
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.signals.collator import PADDING_GROUP, Collator, PromptInputs
from compro_cli.signals.request import CaptionRequest, Controls, RegionControl


class _Tolerance(NamedTuple):
    """The maximum mean absolute errors."""

    prompt: float  # Relative to the standard deviation of the prompt embeddings.
    logprob: float


_TOLERANCES = {
    Precision.FP32: _Tolerance(1e-4, 1e-3),
    Precision.FP16: _Tolerance(5e-3, 0.05),
    Precision.INT8: _Tolerance(0.1, 0.5),
}
_STEP_COUNT = 6
_TOP_K = 5


@dataclass(frozen=True, slots=True)
class ReferenceOutputs:
    """The outputs of the torch models under greedy decoding."""

    inputs: PromptInputs
    prompt_embeds: np.ndarray
    logprobs: np.ndarray  # (steps, rows, vocabulary_size)
    input_embeds: list[torch.Tensor]  # Each row's prompt and generated tokens: (positions, hidden_size)
    gate_queries: np.ndarray | None  # (steps, rows, gate_size)
    position_logits: np.ndarray | None


def build_example_inputs(checkpoint: Checkpoint, set_counts: tuple[int, ...]) -> PromptInputs:
    """Return one row per entry of `set_counts`, with random features that have the training statistics."""
    rng = np.random.default_rng(0)
    statistics = checkpoint.statistics
    requests = []
    for set_count in set_counts:
        region_count = set_count + 3
        noise = rng.standard_normal((region_count, len(statistics.mean)), np.float32)
        boxes = np.sort(rng.random((region_count, 4), np.float32))
        image = ImageFeatures("example", statistics.mean + statistics.std * noise, boxes)
        regions = RegionControl([[index, index + 1] for index in range(set_count)])
        requests.append(CaptionRequest(image, Controls(regions=regions)))
    inputs = Collator(checkpoint.manifest.config).collate_requests(requests)
    if checkpoint.manifest.config.use_name_tokens:
        inputs.name_token_ids[inputs.query_group_ids == 1] = int(checkpoint.vocabulary[0])
    return inputs


@torch.no_grad()
def compute_reference_outputs(checkpoint: Checkpoint, gpt2: GPT2Model, set_counts: tuple[int, ...]) -> ReferenceOutputs:
    network = checkpoint.network
    inputs = build_example_inputs(checkpoint, set_counts)
    prompt_embeds = network(*map(torch.from_numpy, inputs), gpt2.wte.weight)
    embeddings = gpt2.wte.weight[checkpoint.vocabulary]
    input_embeds = []
    last_inputs = []
    hidden_states = []
    logprobs = []
    for prompt, prompt_length in zip(prompt_embeds, inputs.prompt_lengths, strict=True):
        segments = [prompt[:prompt_length]]
        cache = None
        for _ in range(_STEP_COUNT):
            output = gpt2(inputs_embeds=segments[-1][None], cache=cache, use_cache=True)
            cache = output.cache
            last_inputs.append(segments[-1][-1])
            hidden_states.append(output.last_hidden_state[0, -1])
            logprobs.append((embeddings @ hidden_states[-1]).log_softmax(dim=0))
            segments.append(embeddings[logprobs[-1].argmax(), None])
        input_embeds.append(torch.cat(segments))
    gate_queries = None
    if network.gate:
        gate_queries = _group_by_step(
            network.gate.compute_queries(torch.stack(last_inputs), torch.stack(hidden_states))
        )
    position_logits = None
    if network.sorter:
        position_logits = network.compute_position_logits(*map(torch.from_numpy, inputs.to_sorter_inputs())).numpy()
    step_logprobs = _group_by_step(torch.stack(logprobs))
    return ReferenceOutputs(inputs, prompt_embeds.numpy(), step_logprobs, input_embeds, gate_queries, position_logits)


def _group_by_step(values: torch.Tensor) -> np.ndarray:
    return values.unflatten(0, (-1, _STEP_COUNT)).transpose(0, 1).numpy()


def verify_graphs(bundle: Bundle, precision: Precision, expected: ReferenceOutputs) -> None:
    """Raise ComproError unless the graphs of `precision` reproduce `expected` on the CPU, within their tolerance."""
    tolerance = _TOLERANCES[precision]
    _, row_count, vocabulary_size = expected.logprobs.shape
    vocabulary = bundle.load_vocabulary()
    # Optimizing would keep a float32 copy, and a packed one, of every weight.
    session_config = SessionConfig(is_optimized=precision is Precision.INT8)
    runner = ModelRunner(bundle, CPU, precision, np.zeros((1, vocabulary_size), np.float32), session_config)
    features, inputs = expected.inputs.split_features()
    prompt_embeds = runner.encode_prompts(inputs, runner.load_features(features.astype(runner.feature_dtype)))
    errors = (prompt_embeds.numpy() - expected.prompt_embeds) / expected.prompt_embeds.std()
    errors = errors[inputs.query_group_ids != PADDING_GROUP]
    _check_error(f"the prompt network in {precision}", errors, tolerance.prompt)

    # These are both the logit bias indices and the beam indices: no token is banned, and each row has one beam.
    zeros = np.zeros((row_count, 1), np.int64)
    greedy_token_ids = vocabulary[expected.logprobs.argmax(axis=2, keepdims=True)]
    queries = [LogitsQuery(zeros, _TOP_K, token_ids) for token_ids in greedy_token_ids]
    cache, prefill_output = runner.run_prefill(prompt_embeds, inputs.prompt_lengths, 1, _STEP_COUNT, queries[0])
    outputs = [prefill_output]
    for input_ids, query in zip(greedy_token_ids, queries[1:], strict=False):
        outputs.append(runner.run_decode_step(cache, zeros, input_ids, query))
    top_indices = np.searchsorted(vocabulary, np.stack([output.top_token_ids[:, 0] for output in outputs]))
    logprobs = np.stack([output.top_logprobs[:, 0] for output in outputs])
    errors = abs(logprobs - np.take_along_axis(expected.logprobs, top_indices, axis=2))
    # Errors are weighted by probability, because those of very unlikely tokens change no caption.
    _check_error(f"GPT-2 in {precision}", np.average(errors, axis=2, weights=np.exp(logprobs)), tolerance.logprob)
    errors = np.stack([np.asarray(output.forced_logprob)[:, 0] for output in outputs]) - expected.logprobs.max(axis=2)
    _check_error(f"GPT-2's forced token in {precision}", errors, tolerance.logprob)

    if expected.gate_queries is not None:
        gate_queries = np.stack([np.asarray(output.gate_queries)[:, 0] for output in outputs])
        errors = (gate_queries - expected.gate_queries) / expected.gate_queries.std()
        _check_error(f"the gate in {precision}", errors, tolerance.logprob)
    if expected.position_logits is not None:
        errors = runner.compute_position_logits(expected.inputs.to_sorter_inputs()) - expected.position_logits
        _check_error("the sorting network", errors, _TOLERANCES[Precision.FP32].logprob)


def _check_error(component: str, errors: np.ndarray, tolerance: float) -> None:
    mean_error = np.abs(errors).mean()
    if not mean_error <= tolerance:  # Also true for NaN.
        raise ComproError(
            f"{component} differs from torch by {mean_error:.2g} (tolerance {tolerance}), so no bundle was written"
        )
