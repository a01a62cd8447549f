"""Readers for plain captions: COCO's and Karpathy's JSON, tables, and text sidecars."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from compro_cli.datasets.annotations import get_coco_image_name, index_coco_images
from compro_cli.datasets.common import format_json_id, iterate_json_list, open_json_stream, parse_split_name
from compro_cli.datasets.image_names import derive_image_name
from compro_cli.errors import ComproError, RowError
from compro_cli.progress import JobStats
from compro_cli.storage.files import list_visible_files, read_lines
from compro_cli.tables.cells import Row, get_cell, parse_image_id, parse_text_list_cell
from compro_cli.tables.chunk import normalize_column_name
from compro_cli.tables.messages import format_value
from compro_cli.tables.readers import Table, open_table
from compro_cli.tables.text_parsers import unwrap_record

_IMAGE_COLUMNS = ("image_id", "file_name")
_CAPTION_COLUMNS = ("reference", "caption", "captions", "text")  # In order of precedence.
_FORMAT_NAME = "a COCO captions file or a Karpathy file"


@dataclass(frozen=True, slots=True)
class CaptionedImage:
    name: str  # Its file name without the extension, or else its id.
    captions: list[str]
    dataset_id: str | None = None  # The id by which a COCO results file refers to it.
    split: str | None = None


def read_captions(source: Path | Table, stats: JobStats) -> list[CaptionedImage]:
    """Return the images of `source` that have captions. Invalid table rows are skipped and recorded in `stats`."""
    source_name = str(source) if isinstance(source, Path) else "the table of references"
    if isinstance(source, Table):
        images = _read_table(source, source_name, stats)
    elif source.is_dir() and list_visible_files(source, {".txt"}):
        images = _read_sidecars(source)
    elif _is_json_object(source):
        with open_json_stream(source, _FORMAT_NAME) as file:
            images = _read_json_dataset(file)
    else:
        with open_table(source, required_column=_IMAGE_COLUMNS) as table:
            images = _read_table(table, source_name, stats)
    images = [image for image in images if image.captions]
    if not images:
        raise ComproError(f"{source_name} has no captions; expected {_FORMAT_NAME}, a table, or .txt sidecars")
    return images


def _is_json_object(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    with open_json_stream(path, _FORMAT_NAME) as file:
        return file.read(4096).lstrip().startswith(b"{")


def _read_sidecars(directory: Path) -> list[CaptionedImage]:
    return [
        CaptionedImage(derive_image_name(path.relative_to(directory).as_posix()), read_lines(path))
        for path in list_visible_files(directory, {".txt"})
    ]


def _read_json_dataset(file: IO[bytes]) -> list[CaptionedImage]:
    karpathy_images = []
    coco_entries = []
    for image in iterate_json_list(file, "images"):
        if "sentences" in image:
            karpathy_images.append(_parse_karpathy_image(image))
        else:
            coco_entries.append(image)
    return karpathy_images or _parse_coco_captions(coco_entries, iterate_json_list(file, "annotations"))


def _parse_karpathy_image(image: dict[str, Any]) -> CaptionedImage:
    captions = [
        _validate_caption(sentence["raw"] if "raw" in sentence else " ".join(sentence["tokens"]))
        for sentence in image["sentences"]
    ]
    dataset_id = image.get("cocoid", image.get("imgid"))
    return CaptionedImage(
        derive_image_name(image["filename"]),
        captions,
        dataset_id=None if dataset_id is None else format_json_id(dataset_id),
        split=parse_split_name(image["split"]) if "split" in image else None,
    )


def _parse_coco_captions(images: list[dict[str, Any]], annotations: Iterable[dict[str, Any]]) -> list[CaptionedImage]:
    captions_by_id = defaultdict(list)
    for annotation in annotations:
        captions_by_id[format_json_id(annotation["image_id"])].append(_validate_caption(annotation["caption"]))
    images_by_id = index_coco_images(images or [{"id": coco_id} for coco_id in captions_by_id])
    return [
        CaptionedImage(get_coco_image_name(image), captions_by_id[coco_id], coco_id)
        for coco_id, image in images_by_id.items()
    ]


def _validate_caption(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a caption is {format_value(value)}; expected a string")
    return value


def _read_table(table: Table, source_name: str, stats: JobStats) -> list[CaptionedImage]:
    column_names = set(map(normalize_column_name, table.schema.names))
    caption_column = next((column for column in _CAPTION_COLUMNS if column in column_names), None)
    if caption_column is None:
        raise ComproError(
            f"{source_name} has the columns {format_value(table.schema.names)}; "
            f"expected one of {', '.join(_CAPTION_COLUMNS)}"
        )
    images: dict[str, CaptionedImage] = {}
    for row_index, record in enumerate(table.iterate_cells({*_IMAGE_COLUMNS, "split", caption_column})):
        try:
            row = unwrap_record(record)
            name = parse_image_name(row)
            split = _parse_split_cell(row)
            captions = parse_text_list_cell(row, caption_column)
            if not captions:
                raise RowError(f"{caption_column} is empty; expected a caption")
            image = images.setdefault(name, CaptionedImage(name, [], split=split))
            if image.split != split:
                raise RowError(f"split is {split}, but an earlier row of image {format_value(name)} has {image.split}")
            image.captions.extend(captions)
        except RowError as error:
            stats.record_error(f"{source_name}, row {row_index}: {error}")
    return list(images.values())


def parse_image_name(row: Row) -> str:
    """Return the `file_name` of `row` without its extension, or else its `image_id`."""
    file_name = get_cell(row, "file_name")
    return derive_image_name(file_name) if isinstance(file_name, str) else parse_image_id(row)


def _parse_split_cell(row: Row) -> str | None:
    value = get_cell(row, "split")
    try:
        return None if value is None else parse_split_name(str(value))
    except ValueError as error:
        raise RowError(str(error)) from error
