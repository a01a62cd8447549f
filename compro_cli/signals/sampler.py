"""Random controls that a caption can satisfy."""

import json
from collections import defaultdict
from collections.abc import Collection
from itertools import cycle, islice, product
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa

from compro_cli.datasets.annotations import ImageAnnotations
from compro_cli.features.boxes import compute_box_iou, suppress_overlapping_boxes
from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.manifests import LengthRanges
from compro_cli.signals.base import SignalContext
from compro_cli.signals.length import LengthSignal
from compro_cli.signals.regions import RegionSignal
from compro_cli.signals.registry import build_control_schema, create_structure_signals
from compro_cli.text.words import MAX_WORDS, count_words

_WORDS_PER_SET = 3.5  # A noun phrase with a name of one word, and the words that connect it to the next.
_MAX_SAMPLED_SETS = 5  # References rarely have more.
_SAME_OBJECT_IOU = 0.6
_WHOLE_IMAGE_AREA = 0.98
_ATTEMPTS_PER_ROW = 50


class SetSampler(Protocol):
    """Samples the region sets of one image."""

    def sample_cells(self, set_count: int, max_words: int, rng: np.random.Generator) -> dict[str, Any] | None:
        """Return the cells that request at most `set_count` sets, or None if no set fits in `max_words`."""


class ControlSampler:
    def __init__(self, length_ranges: LengthRanges, signal_names: Collection[str], set_schema: pa.Schema) -> None:
        """`set_schema` has the columns that the set samplers return."""
        signals = create_structure_signals(length_ranges, signal_names)
        self._structure_rows = [
            {column: value for cells in combination for column, value in cells.items()}
            for combination in product(*(map(signal.encode_class, range(signal.class_count)) for signal in signals))
        ]
        self._length_signal = LengthSignal(SignalContext(length_ranges))
        self._samples_regions = RegionSignal.name in signal_names
        self.schema = pa.schema([*(set_schema if self._samples_regions else ()), *build_control_schema(signals)])

    def sample_rows(self, set_sampler: SetSampler, row_count: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        """Return `row_count` distinct rows of controls for one image, or fewer if it has too few regions.

        A caption has one length level and one tense. These combinations are therefore sampled without replacement, so
        that compliant captions are distinct. They repeat only after all have been used.
        """
        distinct_rows = {}
        for index in islice(cycle(rng.permutation(len(self._structure_rows))), _ATTEMPTS_PER_ROW * row_count):
            row = self._structure_rows[index]
            set_cells = self._sample_set_cells(set_sampler, row, rng) if self._samples_regions else {}
            if set_cells is not None:
                distinct_rows[json.dumps(row | set_cells)] = row | set_cells
            if len(distinct_rows) == row_count:
                break
        return list(distinct_rows.values())

    def _sample_set_cells(
        self, set_sampler: SetSampler, row: dict[str, Any], rng: np.random.Generator
    ) -> dict[str, Any] | None:
        length = self._length_signal.parse_row(row)
        max_words = length.max_words if length else MAX_WORDS
        max_set_count = min(int(max_words / _WORDS_PER_SET), _MAX_SAMPLED_SETS)
        return set_sampler.sample_cells(int(rng.integers(1, max_set_count + 1)), max_words, rng)


class RegionSampler:
    """Samples detections of distinct objects. A region that was stored for a control table is only a last resort."""

    schema: ClassVar = pa.schema({"regions": pa.list_(pa.list_(pa.int32()))})

    def __init__(self, image: ImageFeatures) -> None:
        all_indices = range(len(image.features))
        self._region_indices = sorted(set(all_indices) - image.get_requested_indices()) or list(all_indices)
        boxes = image.get_normalized_boxes()[self._region_indices]
        self._areas = (boxes[:, 2:] - boxes[:, :2]).clip(1e-3).prod(axis=1)
        self._is_overlapping = compute_box_iou(boxes, boxes) > _SAME_OBJECT_IOU
        # `extract` stores the whole image as region 0. It is not an object.
        self._first_object_offset = int(self._areas[0] > _WHOLE_IMAGE_AREA)

    def sample_cells(self, set_count: int, max_words: int, rng: np.random.Generator) -> dict[str, Any]:
        order = _sample_order(self._areas, rng)
        candidates = order[order >= self._first_object_offset].tolist()
        offsets = suppress_overlapping_boxes(candidates, self._is_overlapping, set_count)
        return {"regions": [[self._region_indices[offset]] for offset in offsets] or None}


class AnnotationSampler:
    """Samples annotated classes. A set has the main instances of one class, so that no row repeats a name."""

    schema: ClassVar = pa.schema(
        {
            "boxes": pa.list_(pa.list_(pa.list_(pa.float64()))),
            "image_size": pa.list_(pa.int32()),
            "mention": pa.list_(pa.string()),
        }
    )

    def __init__(self, annotations: ImageAnnotations) -> None:
        self._annotations = annotations
        areas = annotations.compute_areas()
        indices_by_name = defaultdict(list)
        for index in np.argsort(-areas, kind="stable").tolist():
            indices_by_name[annotations.class_names[index]].append(index)
        self._names = list(indices_by_name)
        self._sets = [annotations.select_instances(indices) for indices in indices_by_name.values()]
        self._areas = np.array([areas[indices].sum() for indices in self._sets])

    def sample_cells(self, set_count: int, max_words: int, rng: np.random.Generator) -> dict[str, Any] | None:
        names: list[str] = []
        box_sets = []
        remaining_words = float(max_words)
        for set_index in _sample_order(self._areas, rng):
            required_words = _WORDS_PER_SET - 1 + count_words(self._names[set_index])
            if len(names) < set_count and required_words <= remaining_words:
                remaining_words -= required_words
                names.append(self._names[set_index])
                box_sets.append([self._annotations.boxes[index] for index in self._sets[set_index]])
        return {"boxes": box_sets, "image_size": self._annotations.size, "mention": names} if names else None


def _sample_order(areas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation in which larger `areas` tend to come first, as they do in reference captions."""
    # Sorting by logit plus Gumbel noise samples without replacement.
    return np.argsort(-np.log(areas) / 2 - rng.gumbel(size=len(areas)))
