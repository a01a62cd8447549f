"""Extraction tasks: an image, and the boxes and names that control tables request in it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from compro_cli.errors import RowError
from compro_cli.extraction.config import DETECTOR
from compro_cli.extraction.image_sets import ImageFile, ImageSet
from compro_cli.extraction.images import DecodedImage, create_read_error, read_image
from compro_cli.features.boxes import BoxSets, parse_box_sets
from compro_cli.features.image_features import MAX_REGIONS
from compro_cli.parallel import map_in_threads
from compro_cli.signals.region_names import parse_set_names
from compro_cli.signals.region_options import BoxFormat
from compro_cli.signals.regions import count_region_sets
from compro_cli.signals.registry import apply_row_defaults
from compro_cli.tables.cells import Row, is_blank, parse_image_id
from compro_cli.tables.image_ids import ImageIdResolver, Shard
from compro_cli.tables.readers import Table
from compro_cli.tables.text_parsers import unwrap_record
from compro_cli.text.synonyms import find_labels_for_name
from compro_cli.text.words import normalize_unicode

_MAX_REQUESTED_BOXES = MAX_REGIONS - DETECTOR.max_detections - 1  # One region is the whole image.
REQUEST_COLUMNS = {"image_id", "boxes", "image_size", "mention", "regions"}
_HASH_THREAD_COUNT = 8


@dataclass(frozen=True, slots=True)
class BoxRequest:
    box_sets: BoxSets
    labels: list[str]  # One for each set.


@dataclass(frozen=True, slots=True)
class ExtractionInput:
    task: "ExtractionTask"
    image: DecodedImage
    requested_boxes: np.ndarray  # (box_count, 4), normalized xyxy. A box occurs once for each of its labels.
    requested_labels: list[str]


@dataclass(frozen=True, slots=True)
class ExtractionTask:
    image_id: str
    path: ImageFile
    box_requests: list[BoxRequest] = field(default_factory=list)  # One for each table row that has boxes.
    names: set[str] = field(default_factory=set)  # Those without boxes or regions, in NFC and casefolded.

    def add_row(self, row: Row, box_format: BoxFormat) -> None:
        """Add the boxes or the names of `row`. Raise RowError if they are invalid."""
        names = parse_set_names(row, count_region_sets(row))
        for name in names:
            # Surrogates, which JSON allows, can be neither tokenized nor stored.
            if name.encode(errors="replace").decode() != name:
                raise RowError(f"mention has the name {name!r}; expected Unicode text")
        box_sets = parse_box_sets(row, box_format)
        if box_sets.sets:
            self.box_requests.append(BoxRequest(box_sets, names))
        elif is_blank(row, "regions"):
            self.names.update(normalize_unicode(name).casefold() for name in names if name)

    def describe_boxes(self) -> list[str]:
        """Return the requested boxes as text for a hash, regardless of their order and duplicates."""
        descriptions: set[str] = set()
        for request in self.box_requests:
            image_size = None if request.box_sets.image_size is None else request.box_sets.image_size.tolist()
            for box_set, label in zip(request.box_sets.sets, request.labels, strict=True):
                descriptions.update(repr((box, label, image_size)) for box in box_set.tolist())
        return sorted(descriptions)

    def list_unmatched_names(self, detected_labels: Sequence[str]) -> list[str]:
        """Return the sorted names that need the open-vocabulary detector."""
        return sorted(name for name in self.names if not find_labels_for_name(name, detected_labels))

    def load_input(self) -> ExtractionInput:
        """Decode the image and normalize its requested boxes. Raise RowError if either is unusable."""
        image = read_image(self.path)
        image_size = np.array(image.size)
        regions: set[tuple[tuple[float, ...], str]] = set()
        for request in self.box_requests:
            for pixel_boxes, label in zip(request.box_sets.rescale_boxes(image_size), request.labels, strict=True):
                boxes = (pixel_boxes / np.tile(image_size, 2)).clip(0, 1).astype(np.float32)
                # A box outside the image has zero area after clipping. Drop it; `caption` reports it as a row error.
                has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
                regions.update((tuple(box), label) for box in boxes[has_area].tolist())
        if len(regions) > _MAX_REQUESTED_BOXES:
            raise RowError(
                f"the control tables have {len(regions)} unique boxes for image_id {self.image_id!r}; "
                f"the maximum is {_MAX_REQUESTED_BOXES}"
            )
        sorted_regions = sorted(regions)
        boxes = np.array([box for box, _ in sorted_regions], np.float32).reshape(-1, 4)
        return ExtractionInput(self, image, boxes, [label for _, label in sorted_regions])


def create_extraction_tasks(images: ImageSet, shard: Shard) -> dict[str, ExtractionTask]:
    """Return {image id: task} for the `images` whose id is in `shard`."""
    return {image_id: ExtractionTask(image_id, file) for image_id, file in images.items() if image_id in shard}


def add_region_requests(
    tasks: Mapping[str, ExtractionTask],
    table: Table,
    shard: Shard,
    id_resolver: ImageIdResolver,
    box_format: BoxFormat,
    row_defaults: Row | None = None,
) -> list[str]:
    """Add the boxes and names in `shard` of `table` to `tasks`, and return an error message for each invalid row."""
    error_messages = []
    for chunk in table.iterate_shard_chunks(shard):
        for row_index, record in zip(chunk.row_indices, chunk.select_cells(REQUEST_COLUMNS), strict=True):
            try:
                row = apply_row_defaults(unwrap_record(record), row_defaults or {})
                if not (is_blank(row, "boxes") and is_blank(row, "mention")):
                    tasks[id_resolver.resolve_id(parse_image_id(row))].add_row(row, box_format)
            except RowError as error:
                error_messages.append(f"row {row_index}: {error}")
    return error_messages


def hash_image_files(tasks: Iterable[ExtractionTask]) -> Iterator[str | RowError]:
    """Yield a hash of the file content of each of `tasks`, or the error if it cannot be read."""

    def hash_image_file(task: ExtractionTask) -> str:
        try:
            with task.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except (OSError, ValueError) as error:
            raise create_read_error(task.path, error) from error

    return map_in_threads(hash_image_file, tasks, _HASH_THREAD_COUNT, 4 * _HASH_THREAD_COUNT)
