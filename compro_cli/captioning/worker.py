"""Captions the rows of a chunk. All work per row happens here, in a worker process if there are any."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Self

from compro_cli.captioning.processor import ProcessorConfig, RequestProcessor
from compro_cli.captioning.tasks import TaskSink
from compro_cli.engine.beam_search import Hypothesis
from compro_cli.engine.device_context import DeviceContext
from compro_cli.engine.generator import CaptionGenerator, load_feature_table
from compro_cli.engine.params import plan_search_rounds
from compro_cli.errors import RowError
from compro_cli.extraction.similarity import SimilarityScorer
from compro_cli.formats.bundle import Bundle
from compro_cli.signals.request import CaptionRequest
from compro_cli.signals.results import CaptionResult, encode_results
from compro_cli.tables.chunk import Chunk


class CaptionWorker:
    def __init__(self, processor: RequestProcessor, generator: CaptionGenerator) -> None:
        self._processor = processor
        self._generator = generator

    @classmethod
    def from_config(cls, config: ProcessorConfig, bundle: Bundle) -> Self:
        return cls(RequestProcessor(config), CaptionGenerator(bundle))

    def caption_chunk(
        self, chunk: Chunk, context: DeviceContext, sink: TaskSink, scorer: SimilarityScorer | None = None
    ) -> None:
        """Give `sink` the results of the invalid rows of `chunk`, and then those that each batch completes."""
        parsed = self._processor.preprocess(chunk)
        errors = {index: str(error) for index, error in parsed.items() if isinstance(error, RowError)}
        sink.add_payloads({index: encode_results(index, [CaptionResult(error=errors[index])]) for index in errors})
        requests = {index: request for index, request in parsed.items() if isinstance(request, CaptionRequest)}
        if not requests:
            return
        duplicate_indices = _group_identical_requests(requests)
        for row_results in self._search_rows({index: requests[index] for index in duplicate_indices}, context, scorer):
            sink.add_payloads(
                {
                    index: encode_results(index, results)
                    for first_index, results in row_results.items()
                    for index in duplicate_indices[first_index]
                }
            )

    def _search_rows(
        self, pending: dict[int, CaptionRequest], context: DeviceContext, scorer: SimilarityScorer | None
    ) -> Iterator[dict[int, list[CaptionResult]]]:
        """Run each search round on the rows that are still `pending`, and yield {row index: results} per batch."""
        search_params = self._processor.config.search_params
        feature_table = load_feature_table(context, list(pending.values()))
        earlier_hypotheses: dict[int, list[Hypothesis]] = {}
        search_rounds = plan_search_rounds(search_params)
        for search_round in search_rounds:
            is_last_round = search_round is search_rounds[-1]
            # Only a constrained search can generate a prefix.
            row_indices = [
                index
                for index, request in pending.items()
                if search_round.is_constrained or is_last_round or not request.controls.text.prefix
            ]
            requests = [pending[index] for index in row_indices]
            for batch in self._generator.generate_batches(
                context, feature_table, requests, search_params, search_round
            ):
                outputs = {row_indices[index]: output for index, output in batch.items()}
                for row_index in outputs.keys() & earlier_hypotheses.keys():
                    outputs[row_index].hypotheses.extend(earlier_hypotheses[row_index])
                    outputs[row_index].hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
                row_results = {}
                for row_index, outcome in self._processor.postprocess(outputs, pending, scorer).items():
                    if outcome.is_final or is_last_round:
                        row_results[row_index] = outcome.results
                        del pending[row_index]
                    else:
                        earlier_hypotheses[row_index] = outputs[row_index].hypotheses
                yield row_results


def _group_identical_requests(requests: dict[int, CaptionRequest]) -> dict[int, list[int]]:
    """Return the row indices of each group of identical `requests`, by the first of them."""
    groups = defaultdict(list)
    for row_index, request in requests.items():
        groups[request.image.image_id, repr(request.controls)].append(row_index)
    return {row_indices[0]: row_indices for row_indices in groups.values()}
