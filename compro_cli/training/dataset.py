"""Training examples, read from the rows of a control table."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from compro_cli.errors import ComproError, RowError
from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.manifests import ModelConfig
from compro_cli.progress import create_progress_bar, log
from compro_cli.signals.base import SignalContext, StructureSignal
from compro_cli.signals.column_hints import warn_about_misnamed_columns
from compro_cli.signals.region_options import RegionOptions
from compro_cli.signals.regions import RegionSignal
from compro_cli.signals.registry import create_signals, create_structure_signals, get_control_columns, parse_controls
from compro_cli.signals.request import CaptionRequest, RegionControl
from compro_cli.tables.cells import (
    Row,
    parse_image_id,
    parse_integer,
    parse_integer_cell,
    parse_list_cell,
    parse_text_list_cell,
)
from compro_cli.tables.readers import open_table
from compro_cli.tables.text_parsers import unwrap_record
from compro_cli.text.words import MAX_WORDS, count_words, detokenize_text
from compro_cli.training.feature_file import FeatureFile

_MAX_REFERENCE_WORDS = 2 * MAX_WORDS
_MAX_SAMPLING_WEIGHT = 100
_HOLDOUT_FRACTION = 0.1
_MAX_HOLDOUT_IMAGES = 1000
_REGION_OPTIONS = RegionOptions(min_box_iou=0)  # As in the papers, an annotated box takes its best detection.


@dataclass(frozen=True, slots=True)
class Phrase:
    text: str
    set_index: int  # The region set that the phrase refers to.


Segments = list[str | Phrase]  # A caption, as its phrases and the text around them.


@dataclass(frozen=True, slots=True)
class Example:
    """A target caption and the region sets that it mentions."""

    image: ImageFeatures  # From a FeatureFile, so its `features` are indices.
    region_sets: list[list[int]]
    segments: Segments  # A single string if the table has no spans.
    sampling_weight: int | None = None  # The number of times that an epoch has it, if the table gives one.

    @property
    def caption(self) -> str:
        """The target text: capitalized, and without final punctuation, which the EOS token replaces."""
        text = " ".join(join_segments(self.segments).split()).rstrip(" .,!")
        return text[0].upper() + text[1:]

    @property
    def phrases(self) -> list[Phrase]:
        return [segment for segment in self.segments if isinstance(segment, Phrase)]

    def compute_word_set_indices(self) -> list[int]:
        """Return the index of the region set that each word refers to, or -1 for a word outside every phrase."""
        set_indices = [-1] * len(join_segments(self.segments).split())
        for segment_index, segment in enumerate(self.segments):
            if isinstance(segment, Phrase):
                word_end = len(join_segments(self.segments[: segment_index + 1]).split())
                word_count = len(segment.text.split())
                set_indices[word_end - word_count : word_end] = [segment.set_index] * word_count
        return set_indices


@dataclass(frozen=True, slots=True)
class CaptionDataset:
    examples: list[Example]
    fingerprint: object  # Identifies the table that `examples` are from.

    @classmethod
    def read_table(cls, table_path: Path, feature_file: FeatureFile, model_config: ModelConfig) -> Self:
        """Return one example for each reference in the table. Invalid rows are skipped with a warning."""
        parser = _ExampleParser(feature_file, model_config)
        examples: list[Example] = []
        row_errors: list[str] = []
        with (
            open_table(table_path) as table,
            create_progress_bar(f"reading {table_path.name}", "rows", table.row_count) as progress_bar,
        ):
            fingerprint = table.compute_fingerprint()
            columns = get_control_columns() | {"reference", "spans", "sampling_weight"}
            warn_about_misnamed_columns(table.schema.names, columns)
            for row_index, row in enumerate(table.iterate_cells(columns)):
                try:
                    examples += parser.parse_examples(unwrap_record(row))
                except RowError as error:
                    row_errors.append(f"row {row_index}: {error}")
                progress_bar.update()
        if not examples:
            first_error = f"; {row_errors[0]}" if row_errors else ""
            raise ComproError(f"{table_path} has no row to train on{first_error}")
        if row_errors:
            log.warning("%s: skipping %d invalid rows; the first is %s", table_path, len(row_errors), row_errors[0])
        return cls(examples, fingerprint)

    @property
    def image_ids(self) -> list[str]:
        return sorted({example.image.image_id for example in self.examples})

    def split_validation(self) -> tuple[Self, Self]:
        """Return a training and a validation dataset that share no image. The row order does not affect the split."""
        image_ids = sorted(self.image_ids, key=lambda image_id: hashlib.sha256(ascii(image_id).encode()).digest())
        if len(image_ids) == 1:
            raise ComproError("--val is missing, and the training table has only one image, so none can be held out")
        holdout_ids = set(image_ids[: min(math.ceil(_HOLDOUT_FRACTION * len(image_ids)), _MAX_HOLDOUT_IMAGES)])
        train_examples = [example for example in self.examples if example.image.image_id not in holdout_ids]
        validation_examples = [example for example in self.examples if example.image.image_id in holdout_ids]
        log.info("holding out %d of %d images for validation", len(holdout_ids), len(image_ids))
        return replace(self, examples=train_examples), replace(self, examples=validation_examples, fingerprint=None)


class _ExampleParser:
    def __init__(self, feature_file: FeatureFile, model_config: ModelConfig) -> None:
        self._feature_file = feature_file
        self._model_config = model_config
        self._region_signal = RegionSignal(
            SignalContext(model_config.length_levels.ranges, region_options=_REGION_OPTIONS)
        )
        self._structure_signals = create_structure_signals(model_config.length_levels.ranges, model_config.signals)

    def parse_examples(self, row: Row) -> list[Example]:
        image = self._feature_file.add_image(parse_image_id(row))
        region_sets = self._parse_region_sets(row, image)
        references = _parse_references(row)
        sampling_weight = parse_integer_cell(row, "sampling_weight", 1, _MAX_SAMPLING_WEIGHT)
        # Spans index into one reference, so they are ignored if there are several.
        spans = _parse_spans(row, len(region_sets), references[0]) if region_sets and len(references) == 1 else []
        examples = [
            Example(image, region_sets, split_caption(*detokenize_text(reference, spans)), sampling_weight)
            for reference in references
        ]
        if not self._model_config.optional_signals:
            for example in examples:
                self._validate_required_signals(example)
        return examples

    def _parse_region_sets(self, row: Row, image: ImageFeatures) -> list[list[int]]:
        if RegionSignal.name not in self._model_config.signals:
            return []
        control = self._region_signal.parse_control(row, image)
        if control is None:
            return []
        if not control.is_ordered:
            raise RowError("ordered is false; training expects the region sets in the reference's order")
        return control.sets

    def _validate_required_signals(self, example: Example) -> None:
        request = build_request(example, self._structure_signals)
        for signal in create_signals(self._model_config.signals, self._region_signal.context):
            if signal.get_control(request.controls) is None:
                raise RowError(f"the row has no {signal.name} signal, which this preset requires on every row")


def build_request(example: Example, structure_signals: Sequence[StructureSignal[Any]] = ()) -> CaptionRequest:
    """Return a request for the region sets of `example`, and for its caption's class in each of `structure_signals`."""
    row: dict[str, Any] = {}
    for signal in structure_signals:
        row |= signal.infer_control(example.caption)
    controls = parse_controls(row, example.image, structure_signals)
    if example.region_sets:
        controls = replace(controls, regions=RegionControl(example.region_sets))
    return CaptionRequest(example.image, controls, example.image.get_requested_indices())


def split_caption(caption: str, spans: list[tuple[int, int]], set_indices: list[int] | None = None) -> Segments:
    """Split `caption` at the character ranges in `spans`, which refer to `set_indices`, by default 0, 1, 2, ...

    Text, which may be empty, precedes and follows every phrase, so phrase k is segment 2k + 1.
    """
    segments: Segments = []
    previous_end = 0
    for (start, end), set_index in zip(spans, set_indices or range(len(spans)), strict=True):
        segments += [caption[previous_end:start], Phrase(caption[start:end], set_index)]
        previous_end = end
    return [*segments, caption[previous_end:]]


def join_segments(segments: Segments) -> str:
    return "".join(segment if isinstance(segment, str) else segment.text for segment in segments)


def _parse_references(row: Row) -> list[str]:
    references = parse_text_list_cell(row, "reference")
    if not references:
        raise RowError("reference is empty; expected one or more captions")
    for word_count in map(count_words, references):
        if not 1 <= word_count <= _MAX_REFERENCE_WORDS:
            raise RowError(f"reference has a caption of {word_count} words; expected 1 to {_MAX_REFERENCE_WORDS}")
    return references


def _parse_spans(row: Row, set_count: int, reference: str) -> list[tuple[int, int]]:
    cell_values = parse_list_cell(row, "spans")
    if not cell_values:
        return []
    if len(cell_values) == set_count and all(isinstance(span, list) and len(span) == 2 for span in cell_values):
        spans = [(parse_integer(start, "spans"), parse_integer(end, "spans")) for start, end in cell_values]
        offsets = [0, *(offset for span in spans for offset in span), len(reference)]
        if offsets == sorted(offsets) and all(count_words(reference[start:end]) for start, end in spans):
            return spans
    raise RowError(
        f"spans is {cell_values}; expected a [start, end] in the reference for each of {set_count} sets, in order"
    )
