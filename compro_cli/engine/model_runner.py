"""Runs a bundle's graphs: the sorter, the prompt network, and GPT-2. Several threads may share a runner."""

import math
from collections.abc import Mapping
from functools import cache, cached_property, partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from compro_cli.devices import CPU, Device
from compro_cli.engine.kv_cache import CPU_POLICY, CUDA_POLICY, SEQUENCE_ALIGNMENT, CacheAllocator, KVCache
from compro_cli.engine.session import (
    DEFAULT_SESSION_CONFIG,
    Session,
    SessionConfig,
    probe_cuda_device,
    slice_rows,
    to_ort_value,
)
from compro_cli.errors import ComproError
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.graph_io import (
    PAST_KEY_VALUES_PREFIX,
    PRESENT_KEY_VALUES_PREFIX,
    DecoderTensor,
    PromptTensor,
    SorterTensor,
)
from compro_cli.formats.manifests import Precision
from compro_cli.signals.collator import PADDING_GROUP, PromptInputs, SorterInputs

_CPU_MICRO_BATCH_POSITIONS = 512  # A CPU is fastest while a layer's activations fit in its caches.


class LogitsQuery(NamedTuple):
    """Which log-probabilities a decoder run returns. Both arrays have shape (rows, beams)."""

    logit_bias_index: np.ndarray
    top_k: int
    forced_token_ids: np.ndarray | None = None  # Tokens to score besides the top k, in or outside the vocabulary.

    def select_rows(self, rows: slice) -> "LogitsQuery":
        forced_token_ids = None if self.forced_token_ids is None else self.forced_token_ids[rows]
        return LogitsQuery(self.logit_bias_index[rows], self.top_k, forced_token_ids)

    def to_graph_inputs(self) -> dict[DecoderTensor, np.ndarray]:
        return {
            DecoderTensor.LOGIT_BIAS_INDEX: self.logit_bias_index,
            DecoderTensor.TOP_K: np.array([self.top_k]),
            DecoderTensor.FORCED_TOKEN_IDS: (
                np.zeros_like(self.logit_bias_index) if self.forced_token_ids is None else self.forced_token_ids
            ),
        }


class DecoderOutput(NamedTuple):
    """The outputs of one decoder run. DecoderTensor gives their shapes."""

    top_logprobs: np.ndarray
    top_token_ids: np.ndarray
    eos_logprob: np.ndarray
    forced_logprob: np.ndarray | None = None
    gate_queries: np.ndarray | None = None
    gate_keys: np.ndarray | None = None


class ModelRunner:
    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        precision: Precision,
        logit_bias_table: np.ndarray,
        session_config: SessionConfig = DEFAULT_SESSION_CONFIG,
    ) -> None:
        """Load the graphs of `bundle`. Each decoder run selects a row of `logit_bias_table` for each beam."""
        if device != CPU:
            probe_cuda_device(device)  # Before exporting graphs for it.
        bundle.require_precision(precision)
        self.device = device
        self._bundle = bundle
        self._session_config = session_config
        # Format 1 has an fp32 prompt network beside its fp16 decoder, and weights that use all 8 bits.
        config = session_config._replace(
            allows_tf32=precision is Precision.FP16, has_8_bit_weights=bundle.manifest.format == 1
        )
        load_session = cache(partial(Session, device=device, config=config))
        self._prompt_session = load_session(bundle.get_prompt_graph_path(precision))
        self._prefill_session = load_session(bundle.get_prefill_graph_path(precision))
        self._decoder_session = load_session(bundle.get_decoder_graph_path(precision))
        self._hidden_size = bundle.config.size.hidden_size
        dtype = np.dtype(np.float16 if precision is Precision.FP16 else np.float32)
        self._has_feature_table = PromptTensor.FEATURE_TABLE in self._prompt_session.input_names
        self.feature_dtype = dtype if self._has_feature_table else np.dtype(np.float32)
        # The fp16 graphs are built for CUDA. They run the same way on the CPU, where that path can then be tested.
        self._is_tuned_for_cpu = device == CPU and precision is not Precision.FP16
        self.cache_allocator = CacheAllocator(
            load_session(bundle.get_cache_gather_graph_path(precision)),
            sum(name.startswith(PAST_KEY_VALUES_PREFIX) for name in self._decoder_session.input_names),
            np.zeros((1, 1, self._hidden_size), dtype),
            CPU_POLICY if self._is_tuned_for_cpu else CUDA_POLICY,
        )
        self._shared_inputs: dict[str, ort.OrtValue] = {
            DecoderTensor.LOGIT_BIAS_TABLE: to_ort_value(logit_bias_table, device)
        }
        self._output_names = [DecoderTensor.TOP_LOGPROBS, DecoderTensor.TOP_TOKEN_IDS, DecoderTensor.EOS_LOGPROB]
        if bundle.has_full_tokenizer:
            # The CPU reads only the pages of the tokens that occur.
            token_embeddings = np.load(bundle.token_embeddings_path, mmap_mode="c")
            self._shared_inputs[DecoderTensor.TOKEN_EMBEDDINGS] = to_ort_value(token_embeddings, device)
            self._output_names.append(DecoderTensor.FORCED_LOGPROB)
        self._prefill_output_names = list(self._output_names)
        if bundle.config.has_gate:
            self._output_names.append(DecoderTensor.GATE_QUERIES)
            self._prefill_output_names += [DecoderTensor.GATE_QUERIES, DecoderTensor.GATE_KEYS]
        missing_names = [name for name in self._prefill_output_names if name not in self._prefill_session.output_names]
        if missing_names:
            raise ComproError(
                f"{bundle.get_prefill_graph_path(precision)} has no output {', '.join(missing_names)}; "
                "export the bundle again"
            )

    @cached_property
    def _sorter_session(self) -> Session:
        return Session(self._bundle.sorter_graph_path, self.device, self._session_config)

    def compute_position_logits(self, inputs: SorterInputs) -> np.ndarray:
        outputs = self._sorter_session.run_graph(inputs.to_graph_inputs(), {SorterTensor.POSITION_LOGITS: CPU})
        return outputs[SorterTensor.POSITION_LOGITS].numpy()

    def load_features(self, features: np.ndarray) -> ort.OrtValue:
        """Return the array of a FeatureTable, in `feature_dtype`, where `encode_prompts` reads it."""
        return to_ort_value(features, self.device if self._has_feature_table else CPU)

    def encode_prompts(self, inputs: PromptInputs, features: ort.OrtValue) -> ort.OrtValue:
        """Return the prompt embeddings, shape (rows, positions, hidden_size). `inputs` has indices into `features`."""
        if not self._is_tuned_for_cpu:
            inputs = _align_positions(inputs)
        row_count, prompt_length = inputs.query_ids.shape
        parts = []
        for rows in self._split_micro_batches(row_count, prompt_length + inputs.features.shape[1]):
            graph_inputs: dict[str, np.ndarray | ort.OrtValue] = {PromptTensor.FEATURE_TABLE: features}
            graph_inputs |= {name: array[rows] for name, array in inputs.to_graph_inputs().items()}
            if not self._has_feature_table:
                graph_inputs[PromptTensor.FEATURES] = features.numpy()[inputs.features[rows]]
            outputs = self._run_session(self._prompt_session, graph_inputs, {PromptTensor.PROMPT_EMBEDS: self.device})
            parts.append(outputs[PromptTensor.PROMPT_EMBEDS])
        if len(parts) == 1:
            return parts[0]
        return to_ort_value(np.concatenate([part.numpy() for part in parts]), self.device)

    def run_prefill(
        self,
        prompt_embeds: ort.OrtValue,
        prompt_lengths: np.ndarray,
        beam_count: int,
        step_count: int,
        query: LogitsQuery,
    ) -> tuple[KVCache, DecoderOutput]:
        """Run GPT-2 on right-padded prompts. The output has one beam per row.

        The cache has room for `beam_count` beams, and grows if they take more than about `step_count` steps.
        """
        row_count, position_count, _ = prompt_embeds.shape()
        kv_cache = self.cache_allocator.create_cache(prompt_lengths, position_count, beam_count, step_count)
        if f"{PAST_KEY_VALUES_PREFIX}0" in self._prefill_session.input_names:
            self.cache_allocator.allocate_tensors(kv_cache)
        causal_mask = np.tri(position_count, kv_cache.attention_mask.shape[2], dtype=bool)
        outputs = []
        for rows in self._split_micro_batches(row_count, position_count):
            lengths = prompt_lengths[rows]
            inputs = {
                DecoderTensor.PROMPT_EMBEDS: slice_rows(prompt_embeds, rows),
                DecoderTensor.INPUT_IDS: np.empty((len(lengths), 0), np.int64),
                DecoderTensor.POSITION_IDS: np.broadcast_to(np.arange(position_count), (len(lengths), position_count)),
                DecoderTensor.ATTENTION_MASK: np.broadcast_to(causal_mask, (len(lengths), 1, *causal_mask.shape)),
                DecoderTensor.CACHE_POSITION: np.zeros_like(lengths),
                DecoderTensor.LOGITS_INDICES: (np.arange(len(lengths)) * position_count + lengths - 1)[:, None],
                DecoderTensor.LOGITS_ATTENTION_MASK: kv_cache.attention_mask[rows, None],
            }
            output, tensors = self._run_decoder(
                self._prefill_session,
                inputs | query.select_rows(rows).to_graph_inputs(),
                self._prefill_output_names,
                [slice_rows(tensor, rows) for tensor in kv_cache.tensors],
            )
            outputs.append(output)
        kv_cache.tensors = kv_cache.tensors or tensors
        fields = [parts[0] if parts[0] is None else np.concatenate(parts) for parts in zip(*outputs, strict=True)]
        return kv_cache, DecoderOutput._make(fields)

    def run_decode_step(
        self, kv_cache: KVCache, beam_indices: np.ndarray, input_ids: np.ndarray, query: LogitsQuery
    ) -> DecoderOutput:
        """Extend the previous step's beam `beam_indices[row, beam]` with the token `input_ids[row, beam]`."""
        row_count, beam_count = input_ids.shape
        first_slot = self.cache_allocator.append_slots(kv_cache, beam_indices)
        inputs = {
            DecoderTensor.PROMPT_EMBEDS: np.empty((row_count, 0, self._hidden_size), np.float32),
            DecoderTensor.INPUT_IDS: input_ids,
            DecoderTensor.POSITION_IDS: np.broadcast_to(kv_cache.position_ids[:, None], input_ids.shape),
            DecoderTensor.ATTENTION_MASK: kv_cache.attention_mask[:, None],
            DecoderTensor.CACHE_POSITION: np.full(row_count, first_slot),
            DecoderTensor.LOGITS_INDICES: np.arange(input_ids.size).reshape(row_count, beam_count),
            DecoderTensor.LOGITS_ATTENTION_MASK: kv_cache.attention_mask[:, None],
        }
        output, _ = self._run_decoder(
            self._decoder_session, inputs | query.to_graph_inputs(), self._output_names, kv_cache.tensors
        )
        kv_cache.position_ids = kv_cache.position_ids + 1
        return output

    def _run_decoder(
        self,
        session: Session,
        inputs: Mapping[DecoderTensor, np.ndarray | ort.OrtValue],
        output_names: list[DecoderTensor],
        tensors: list[ort.OrtValue],
    ) -> tuple[DecoderOutput, list[ort.OrtValue]]:
        """Run GPT-2, and return the cache's tensors too: `tensors`, updated in place, or new ones if it is empty."""
        present_names = [f"{PRESENT_KEY_VALUES_PREFIX}{index}" for index in range(self.cache_allocator.tensor_count)]
        graph_inputs = {f"{PAST_KEY_VALUES_PREFIX}{index}": tensor for index, tensor in enumerate(tensors)}
        graph_inputs.update(inputs.items())
        destinations: dict[str, Device | ort.OrtValue] = dict.fromkeys(output_names, CPU)
        destinations.update(zip(present_names, tensors or repeat(self.device), strict=False))
        outputs = self._run_session(session, graph_inputs, destinations)
        arrays = {name: outputs[name].numpy() for name in output_names}
        output = DecoderOutput(
            top_logprobs=arrays[DecoderTensor.TOP_LOGPROBS],
            top_token_ids=arrays[DecoderTensor.TOP_TOKEN_IDS],
            eos_logprob=arrays[DecoderTensor.EOS_LOGPROB],
            forced_logprob=arrays.get(DecoderTensor.FORCED_LOGPROB),
            gate_queries=arrays.get(DecoderTensor.GATE_QUERIES),
            gate_keys=arrays.get(DecoderTensor.GATE_KEYS),
        )
        return output, [outputs[name] for name in present_names]

    def _run_session(
        self,
        session: Session,
        inputs: Mapping[str, np.ndarray | ort.OrtValue],
        outputs: Mapping[str, Device | ort.OrtValue],
    ) -> dict[str, ort.OrtValue]:
        """Run `session` on those of `inputs` and the shared inputs that its graph has."""
        available_inputs = {**inputs, **self._shared_inputs}
        return session.run_graph({name: available_inputs[name] for name in session.input_names}, outputs)

    def _split_micro_batches(self, row_count: int, position_count: int) -> list[slice]:
        """Return the slices of rows to run together. CUDA runs all rows at once."""
        count = math.ceil(row_count * position_count / _CPU_MICRO_BATCH_POSITIONS) if self._is_tuned_for_cpu else 1
        return [slice(rows[0], rows[-1] + 1) for rows in np.array_split(np.arange(row_count), min(count, row_count))]


def _align_positions(inputs: PromptInputs) -> PromptInputs:
    """Pad the regions of `inputs`, so that CUDA's fused attention kernel accepts the number of positions."""
    padding = ((0, 0), (0, -(inputs.features.shape[1] + inputs.query_ids.shape[1]) % SEQUENCE_ALIGNMENT))
    return inputs._replace(
        features=np.pad(inputs.features, padding),
        normalized_boxes=np.pad(inputs.normalized_boxes, (*padding, (0, 0))),
        region_group_ids=np.pad(inputs.region_group_ids, padding, constant_values=PADDING_GROUP),
    )
