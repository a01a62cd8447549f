"""Preprocessing and postprocessing: table rows to requests, and generation outputs to results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from compro_cli.captioning.reranking import compute_similarities, rerank_outputs
from compro_cli.captioning.selection import select_hypotheses
from compro_cli.engine.beam_search import GenerationOutput, Hypothesis
from compro_cli.engine.params import Search
from compro_cli.errors import RowError
from compro_cli.extraction.similarity import SimilarityScorer, get_whole_image_feature
from compro_cli.features.adapter import Adapter
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import FeatureSource, FeatureStore
from compro_cli.formats.manifests import ModelConfig
from compro_cli.signals.base import CategoricalSignal, SignalContext
from compro_cli.signals.compliance import measure_compliance
from compro_cli.signals.constraints import validate_constraints
from compro_cli.signals.grounding import align_phrases_to_sets
from compro_cli.signals.region_options import RegionOptions
from compro_cli.signals.registry import SIGNALS, apply_row_defaults, create_signals, get_control_columns, parse_controls
from compro_cli.signals.request import CaptionRequest, Controls
from compro_cli.signals.results import CaptionResult
from compro_cli.tables.cells import Row, parse_image_id
from compro_cli.tables.chunk import Chunk
from compro_cli.tables.text_parsers import unwrap_record
from compro_cli.text.vectors import WordVectors
from compro_cli.text.words import count_words

_UNSATISFIED_ERROR = (
    "the search found no caption that satisfies the length limits, names and text constraints; relax one"
)
_OVERFLOW_ERROR = "the model's logits are not finite; check this image's features, or use --precision fp32"


@dataclass(frozen=True, slots=True)
class ProcessorConfig:
    """Everything from which a worker process builds its own RequestProcessor."""

    features: FeatureSource
    model_config: ModelConfig
    adapter: Adapter | None
    signals: tuple[str, ...]
    row_defaults: Row
    region_options: RegionOptions
    word_vectors_path: Path | None
    search_params: Search
    can_force_text: bool  # False for a bundle of format 1, which has no tokenizer.
    image_similarity: bool
    rerank: bool

    @property
    def needs_similarity(self) -> bool:
        return self.image_similarity or self.rerank


class RowOutcome(NamedTuple):
    results: list[CaptionResult]  # The best captions so far, or one error.
    is_final: bool  # False if another search might improve them.


class RequestProcessor:
    def __init__(self, config: ProcessorConfig, features: FeatureStore | None = None) -> None:
        """`features` is the open store of `config.features`, if the caller has one."""
        self.config = config
        self._features = features or FeatureStore(config.features)
        word_vectors = WordVectors.from_glove(config.word_vectors_path) if config.word_vectors_path else None
        context = SignalContext(
            config.model_config.length_levels.ranges,
            word_vectors,
            config.model_config.has_sorter,
            config.region_options,
        )
        self._active_signals = create_signals(config.signals, context)
        self._all_signals = create_signals(SIGNALS, context)
        self._categorical_signals = [signal for signal in self._active_signals if isinstance(signal, CategoricalSignal)]

    def preprocess(self, chunk: Chunk) -> dict[int, CaptionRequest | RowError]:
        """Return {row index: request or error} for each row of `chunk`."""
        read_image = cache(self._read_image)
        requests: dict[int, CaptionRequest | RowError] = {}
        for row_index, record in zip(chunk.row_indices, chunk.select_cells(get_control_columns()), strict=True):
            try:
                requests[row_index] = self._build_request(unwrap_record(record), read_image)
            except RowError as error:
                # The copy has no traceback, whose frames would keep the chunk's images in memory.
                requests[row_index] = RowError(str(error))
        return requests

    def postprocess(
        self,
        outputs: dict[int, GenerationOutput],
        requests: dict[int, CaptionRequest],
        scorer: SimilarityScorer | None,
    ) -> dict[int, RowOutcome]:
        """Select, score and ground the captions of each of `outputs`. The dictionaries are by row index."""
        if scorer and self.config.rerank:
            outputs = rerank_outputs(outputs, requests, scorer)
        outcomes = {row_index: self._build_outcome(output) for row_index, output in outputs.items()}
        if scorer and self.config.image_similarity:
            captions = {index: [result.caption or "" for result in outcomes[index].results] for index in outcomes}
            for row_index, similarities in compute_similarities(captions, requests, scorer).items():
                results = outcomes[row_index].results
                results[:] = [
                    replace(result, image_similarity=None if result.error else similarity)
                    for result, similarity in zip(results, similarities, strict=True)
                ]
        return outcomes

    def _read_image(self, image_id: str) -> tuple[ImageFeatures, ImageFeatures]:
        """Return the stored features, to which controls refer, and the adapted ones, which the model reads."""
        adapter = self.config.adapter
        image = self._features.read_image(image_id)
        image.validate_feature_dim(len(adapter.pca_mean) if adapter else self.config.model_config.feature_dim)
        return image, adapter.adapt_features(image) if adapter else image

    def _build_request(
        self, row: Row, read_image: Callable[[str], tuple[ImageFeatures, ImageFeatures]]
    ) -> CaptionRequest:
        stored_image, adapted_image = read_image(parse_image_id(row))
        controls = parse_controls(apply_row_defaults(row, self.config.row_defaults), stored_image, self._active_signals)
        self._validate_controls(controls)
        if self.config.needs_similarity:
            get_whole_image_feature(stored_image)  # Raises RowError here, where it fails only this row.
        return CaptionRequest(adapted_image, controls, stored_image.get_requested_indices())

    def _validate_controls(self, controls: Controls) -> None:
        if not self.config.model_config.optional_signals:
            for signal in self._active_signals:
                if signal.get_control(controls) is None:
                    raise RowError(f"this model needs {signal.name} on every row: give {' or '.join(signal.columns)}")
        _, max_trained_words = self.config.model_config.length_levels.ranges[-1]
        if controls.length and controls.length.min_words > max_trained_words:
            raise RowError(
                f"min_words is {controls.length.min_words}, but this model's longest length range ends at "
                f"{max_trained_words} words, and it writes nothing coherent beyond that"
            )
        if controls.text.prefix and not self.config.can_force_text:
            raise RowError("prefix needs a bundle of format 2; export this model's checkpoint again")
        if self.config.search_params.enforce:
            validate_constraints(controls)

    def _build_outcome(self, output: GenerationOutput) -> RowOutcome:
        search_params = self.config.search_params
        controls = output.controls
        if search_params.enforce:
            selection = select_hypotheses(
                output.hypotheses,
                controls,
                self._categorical_signals,
                search_params.num_captions,
                self.config.can_force_text,
            )
        else:
            selection = select_hypotheses(output.hypotheses, Controls(), (), search_params.num_captions, False)
        results = [
            self._build_result(rank, hypothesis, controls) for rank, hypothesis in enumerate(selection.hypotheses)
        ]
        error = _UNSATISFIED_ERROR if output.hypotheses or controls.text.prefix else _OVERFLOW_ERROR
        return RowOutcome(results or [CaptionResult(error=error)], selection.is_satisfied)

    def _build_result(self, rank: int, hypothesis: Hypothesis, controls: Controls) -> CaptionResult:
        grounding = None
        if hypothesis.gate_logits is not None and controls.regions:
            input_indices = controls.regions.input_indices
            spans = align_phrases_to_sets(hypothesis.text, hypothesis.gate_logits)
            grounding = [span._replace(set_index=input_indices[span.set_index]) for span in spans]
        return CaptionResult(
            rank=rank,
            caption=hypothesis.text,
            avg_logprob=hypothesis.avg_logprob,
            word_count=count_words(hypothesis.text),
            finish_reason="cap" if hypothesis.reached_max_words else "stop",
            scores=measure_compliance(hypothesis.text, controls, self._all_signals),
            grounding=grounding,
        )
