"""The host's half of generation: batching, collation and search. It reaches the model through a DeviceContext."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from compro_cli.engine.beam_search import BeamSearch, GenerationOutput, SearchBatch
from compro_cli.engine.constrained_search import ConstrainedBeamSearch
from compro_cli.engine.decoding import run_decode_loop
from compro_cli.engine.device_context import DeviceContext, PromptEmbeds
from compro_cli.engine.length_constraints import LengthConstraints
from compro_cli.engine.params import Search, SearchRound
from compro_cli.engine.sampling import SamplingParams, TopKSampling
from compro_cli.engine.scheduler import Scheduler
from compro_cli.engine.vocabulary import Vocabulary
from compro_cli.formats.bundle import Bundle
from compro_cli.signals.collator import Collator, FeatureTable
from compro_cli.signals.request import CaptionRequest


class CaptionGenerator:
    """It loads no graph, so each worker process has its own."""

    def __init__(self, bundle: Bundle) -> None:
        self.vocabulary = Vocabulary(bundle.load_tokens(), bundle.load_vocabulary())
        self._length_levels = bundle.config.length_levels.model_copy(update={"decay": bundle.config.default_decay})
        self._tokenizer = bundle.load_tokenizer()
        self._collator = Collator(bundle.config, self._tokenizer)
        self._scheduler = Scheduler(self._collator)

    def generate_batches(
        self,
        context: DeviceContext,
        feature_table: FeatureTable,
        requests: list[CaptionRequest],
        search_params: Search,
        search_round: SearchRound,
    ) -> Iterator[dict[int, GenerationOutput]]:
        """Run `search_round` on `requests`, and yield {request index: output} for each batch.

        `feature_table` has their images, and `load_feature_table` has loaded it into `context`.
        """

        def run_search(batch_requests: list[CaptionRequest]) -> list[GenerationOutput]:
            batch_requests = self._order_region_sets(context, batch_requests)
            batch = SearchBatch(
                [request.controls for request in batch_requests],
                self._collator.collate_requests(batch_requests, feature_table),
                self._build_constraints(batch_requests, search_params),
            )
            search = (
                ConstrainedBeamSearch(batch, self.vocabulary, search_round, search_params.no_repeat, self._tokenizer)
                if search_round.is_constrained
                else BeamSearch(batch, self.vocabulary, search_round, search_params.no_repeat)
            )
            run_decode_loop(context, batch.inputs, search)
            return search.get_outputs()

        return self._scheduler.run_batches(requests, search_round.beam_count, context.get_config(), run_search)

    def sample_tokens(
        self,
        context: DeviceContext,
        requests: list[CaptionRequest],
        prompt_embeds: np.ndarray,
        sampling_params: SamplingParams,
    ) -> list[list[list[int]]]:
        """Return the token ids of each request's samples, decoded from `prompt_embeds` instead of this model's."""
        prompt_lengths = np.array([self._collator.get_prompt_length(request) for request in requests])
        sampling = TopKSampling(self._build_constraints(requests, Search()), self.vocabulary, sampling_params)
        run_decode_loop(context, PromptEmbeds(prompt_embeds, prompt_lengths), sampling)
        return sampling.outputs

    def _order_region_sets(self, context: DeviceContext, requests: list[CaptionRequest]) -> list[CaptionRequest]:
        """Return `requests` with unordered region sets in the order that the sorting network predicts."""
        unordered = {
            index: request.controls.regions
            for index, request in enumerate(requests)
            if request.controls.regions and not request.controls.regions.is_ordered
        }
        if not unordered:
            return requests
        from scipy.optimize import linear_sum_assignment  # Slow to import.

        inputs = self._collator.collate_requests([requests[index] for index in unordered]).to_sorter_inputs()
        requests = list(requests)
        for (index, regions), logits in zip(unordered.items(), context.compute_position_logits(inputs), strict=True):
            set_count = len(regions.sets)
            # Sinkhorn normalization would not change the best assignment.
            _, order = linear_sum_assignment(np.nan_to_num(logits[:set_count, :set_count].T), maximize=True)
            controls = replace(requests[index].controls, regions=regions.reorder_sets(order.tolist()))
            requests[index] = replace(requests[index], controls=controls)
        return requests

    def _build_constraints(self, requests: list[CaptionRequest], search_params: Search) -> LengthConstraints:
        controls = [request.controls.length for request in requests]
        return LengthConstraints.from_controls(controls, self._length_levels, search_params)


def load_feature_table(context: DeviceContext, requests: list[CaptionRequest]) -> FeatureTable:
    """Send the features of `requests`, which must not be empty, to the device, and return their table."""
    feature_table = FeatureTable(requests)
    context.load_features(feature_table.to_array(context.get_config().feature_dtype))
    return feature_table
