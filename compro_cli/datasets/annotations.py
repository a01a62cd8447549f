"""Readers for object detection annotations: COCO's instances JSON, and YOLO's label files."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from compro_cli.datasets.common import format_json_id, iterate_json_list, open_json_stream
from compro_cli.datasets.image_names import derive_image_name, match_image_names
from compro_cli.errors import ComproError, RowError
from compro_cli.progress import JobStats, log
from compro_cli.storage.files import list_visible_files, read_lines
from compro_cli.tables.messages import format_value

Box = tuple[float, float, float, float]  # xyxy

_NORMALIZED_SIZE = (1, 1)
_MAX_NORMALIZED_COORDINATE = 1.5  # A box may extend beyond the image, but pixel coordinates are far larger.
_DECIMAL_COUNT = 6
_MAX_INSTANCES = 4  # The starters saw no larger region set.
_MIN_RELATIVE_AREA = 0.05
_YAML_SUFFIXES = (".yaml", ".yml")
_YOLO_CLASSES_FILE = "classes.txt"  # labelImg writes it among the label files.


@dataclass(frozen=True, slots=True)
class AnnotationSource:
    paths: tuple[Path, ...]  # Each is a COCO file or a directory of YOLO labels.
    classes_path: Path | None = None  # The names of YOLO's class indices.

    def list_files(self) -> list[Path]:
        annotation_paths = [file_path for path in self.paths for file_path in list_visible_files(path, {".txt"})]
        return [*annotation_paths, self.classes_path] if self.classes_path else annotation_paths


@dataclass(frozen=True, slots=True)
class ImageAnnotations:
    size: tuple[int, int] | None  # The (width, height) that `boxes` refer to, or None for the image's own size.
    boxes: list[Box] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)  # One for each box.

    def add_object(self, class_name: str, box: Box) -> None:
        """Add the part of `box` that is inside the image, unless it has no area."""
        limits = 2 * (self.size or (float("inf"), float("inf")))
        x1, y1, x2, y2 = (
            round(float(min(max(value, 0), limit)), _DECIMAL_COUNT) for value, limit in zip(box, limits, strict=True)
        )
        if x1 < x2 and y1 < y2:
            self.boxes.append((x1, y1, x2, y2))
            self.class_names.append(class_name)

    def compute_areas(self) -> np.ndarray:
        return np.array([(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in self.boxes])

    def select_instances(self, indices: list[int]) -> list[int]:
        """Return the first few of the box `indices`, without those that are much smaller than the first."""
        areas = self.compute_areas()
        return [index for index in indices[:_MAX_INSTANCES] if areas[index] > _MIN_RELATIVE_AREA * areas[indices[0]]]


def read_annotations(
    source: AnnotationSource, image_ids: Collection[str], images_name: str, stats: JobStats
) -> dict[str, ImageAnnotations]:
    """Return {image id: annotations} for those of `image_ids` that `source` lists.

    Invalid annotations are skipped and recorded in `stats`. Messages refer to the images as `images_name`.
    """
    annotations_by_id: dict[str, ImageAnnotations] = {}
    for path in source.paths:
        reader = _AnnotationReader(path, image_ids, images_name, stats)
        images = reader.read_yolo(_read_yolo_classes(source.classes_path)) if path.is_dir() else reader.read_coco()
        for image_id, annotations in images:
            if annotations_by_id.setdefault(image_id, annotations) is not annotations:
                stats.record_error(f"{path}: image {format_value(image_id)} is duplicated; its first entry is kept")
    return annotations_by_id


@dataclass(frozen=True, slots=True)
class _AnnotationReader:
    path: Path
    image_ids: Collection[str]
    images_name: str
    stats: JobStats

    def read_coco(self) -> list[tuple[str, ImageAnnotations]]:
        with open_json_stream(self.path, "a COCO instances file or a directory of YOLO labels") as file:
            class_names = {
                format_json_id(category["id"]): _parse_class_name(category["name"])
                for category in iterate_json_list(file, "categories")
            }
            images = index_coco_images(iterate_json_list(file, "images"))
            if not (class_names and images):
                raise ValueError("the list `categories` or `images` is missing or empty")
            stored_ids = self._match_images({coco_id: get_coco_image_name(image) for coco_id, image in images.items()})
            annotations = {coco_id: ImageAnnotations(_parse_coco_size(images[coco_id])) for coco_id in stored_ids}
            for index, entry in enumerate(iterate_json_list(file, "annotations")):
                coco_id = format_json_id(entry["image_id"])
                is_crowd = entry.get("iscrowd") in (1, "1")  # A crowd's box encloses many objects.
                if coco_id in annotations and not is_crowd:
                    try:
                        annotations[coco_id].add_object(*_parse_coco_object(entry, class_names))
                    except RowError as error:
                        self.stats.record_error(f"{self.path}, annotation {index}: {error}")
        return [(image_id, annotations[coco_id]) for coco_id, image_id in stored_ids.items()]

    def read_yolo(self, class_names: Mapping[int, str]) -> Iterator[tuple[str, ImageAnnotations]]:
        file_names = [
            path.relative_to(self.path).as_posix()
            for path in list_visible_files(self.path, {".txt"})
            if path.name != _YOLO_CLASSES_FILE
        ]
        if not file_names:
            raise ComproError(f"{self.path} has no .txt file; expected YOLO labels, or the path of a COCO file")
        for file_name, image_id in self._match_images({name: derive_image_name(name) for name in file_names}).items():
            annotations = ImageAnnotations(_NORMALIZED_SIZE)
            for line in read_lines(self.path / file_name):
                try:
                    annotations.add_object(*_parse_yolo_line(line, class_names))
                except RowError as error:
                    self.stats.record_error(f"{self.path / file_name}, line {format_value(line)}: {error}")
            yield image_id, annotations

    def _match_images(self, names_by_key: Mapping[str, str]) -> dict[str, str]:
        """Return {key: stored id} for the names that match an image."""
        matches = match_image_names(names_by_key.values(), self.image_ids, self.images_name)
        errors = [match for match in matches.values() if isinstance(match, RowError)]
        if len(errors) == len(matches):
            raise ComproError(f"no image of {self.path} was found: {errors[0]}")
        if errors:
            log.warning("%s: ignoring %d images that were not found; the first: %s", self.path, len(errors), errors[0])
        return {key: match for key, name in names_by_key.items() if isinstance(match := matches[name], str)}


def index_coco_images(images: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return {id: entry} for the entries of a COCO file's list `images`."""
    images_by_id: dict[str, dict[str, Any]] = {}
    for image in images:
        if images_by_id.setdefault(format_json_id(image["id"]), image) != image:
            raise ValueError(f"two images have the id {format_value(image['id'])}")
    return images_by_id


def get_coco_image_name(image: Mapping[str, Any]) -> str:
    return derive_image_name(image["file_name"]) if image.get("file_name") else format_json_id(image["id"])


def _parse_coco_size(image: Mapping[str, Any]) -> tuple[int, int] | None:
    width, height = (int(image.get(key) or 0) for key in ("width", "height"))
    return (width, height) if min(width, height) > 0 else None


def _parse_coco_object(entry: Mapping[str, Any], class_names: Mapping[str, str]) -> tuple[str, Box]:
    class_name = class_names.get(format_json_id(entry["category_id"]))
    if class_name is None:
        raise RowError(f"category_id is {format_value(entry['category_id'])}, which is not in `categories`")
    with suppress(TypeError, ValueError):
        x, y, width, height = map(float, entry.get("bbox") or ())
        if isfinite(x + y + width + height) and min(width, height) >= 0:
            return class_name, (x, y, x + width, y + height)
    raise RowError(f"bbox is {format_value(entry.get('bbox'))}; expected [x, y, width, height]")


def _parse_yolo_line(line: str, class_names: Mapping[int, str]) -> tuple[str, Box]:
    """Parse a class index, followed by a box with an optional confidence, or by a polygon."""
    try:
        class_index, *values = map(float, line.split())
    except ValueError as error:
        raise RowError("expected only numbers, with decimal points and separated by spaces") from error
    if not class_index.is_integer() or int(class_index) not in class_names:
        raise RowError(f"the class index is {class_index:g}, but --classes has {len(class_names)} names, from index 0")
    if not all(abs(value) <= _MAX_NORMALIZED_COORDINATE for value in values):
        raise RowError("expected coordinates from 0 to 1, as fractions of the image's width and height")
    if len(values) in (4, 5) and min(values[2:4]) >= 0:
        x, y, width, height = values[:4]
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        raise RowError("expected a class index, then center x, center y, width and height, or the points of a polygon")
    return class_names[int(class_index)], box


def _read_yolo_classes(path: Path | None) -> dict[int, str]:
    """Return {class index: name} from a text file with one name per line, or from Ultralytics' dataset YAML."""
    if path is None:
        raise ComproError("YOLO labels need --classes; pass a text file with one class name per line, or data.yaml")
    try:
        # BaseLoader builds only strings, lists and dictionaries, so the class "no" does not become False.
        is_yaml = path.suffix.lower() in _YAML_SUFFIXES
        names = yaml.load(path.read_bytes(), yaml.BaseLoader)["names"] if is_yaml else read_lines(path)
        if not names or isinstance(names, str):
            raise ValueError(f"found {format_value(names)}")
        entries = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): _parse_class_name(name) for index, name in entries}
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise ComproError(f"--classes {path} has no valid list of `names`: {type(error).__name__} {error}") from error


def _parse_class_name(value: Any) -> str:
    """Return `value` as it would stand in a caption: "traffic_light" becomes "traffic light"."""
    name = " ".join(str(value).replace("_", " ").split())
    if value is None or not name:
        raise ValueError(f"a class has the name {format_value(value)}")
    return name
