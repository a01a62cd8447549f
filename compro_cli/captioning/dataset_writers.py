"""Writers of the layouts that other tools load: COCO results, a Hugging Face image folder, and text sidecars."""

import filecmp
import os
import re
import shutil
from abc import abstractmethod
from pathlib import Path
from typing import Any

import pyarrow as pa

from compro_cli.captioning.pipeline import CaptionPipeline
from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.image_sets import ImageFile, ImageSet
from compro_cli.extraction.tar_shards import TarMember
from compro_cli.progress import JobStats
from compro_cli.signals.compliance import COMPLIANT_COLUMN
from compro_cli.signals.results import FILE_NAME_COLUMN, IMAGE_SIMILARITY_COLUMN
from compro_cli.storage.files import escape_undecodable_bytes, list_visible_files
from compro_cli.storage.output_directory import OutputDirectory
from compro_cli.storage.staging import sync_file
from compro_cli.tables.cells import parse_image_id
from compro_cli.tables.chunk import Chunk
from compro_cli.tables.image_ids import ImageIdResolver, parse_numeric_id, remove_image_suffix
from compro_cli.tables.messages import format_value
from compro_cli.tables.text_parsers import unwrap_record
from compro_cli.tables.writers import ResultRows, TableWriter

COCO_SCHEMA = pa.schema({"image_id": pa.int64(), "caption": pa.string()})  # An id that is not numeric stays text.
_SIDECAR_SUFFIX = ".txt"
# `datasets` infers types from a file's first rows, so every column must have one type and no nulls.
_IMAGE_FOLDER_COLUMNS = ("caption", "row", "rank", COMPLIANT_COLUMN, IMAGE_SIMILARITY_COLUMN)
# If any path has one of these lowercase words, as COCO_val2014_000000000042.jpg does, `datasets` takes it for the name
# of a split. It then loads only the files that have such a word, which excludes the metadata file.
_SPLIT_KEYWORD_PATTERN = re.compile(
    r"(?<![^-._ 0-9/])(train|training|validation|valid|dev|val|test|testing|eval|evaluation)(?=[-._ 0-9/])"
)


class DatasetWriter(TableWriter):
    """Writes only the rows that have a caption. A row that the layout cannot hold is an error in `stats`."""

    def __init__(self, pipeline: CaptionPipeline, stats: JobStats, table_writer: TableWriter | None = None) -> None:
        """`table_writer` receives the rows that `_write_caption` returns."""
        super().__init__(pipeline.output_schema)
        self._features = pipeline.features
        self._stats = stats
        self._table_writer = table_writer
        self._image_id_by_key: dict[object, str] = {}

    def write_chunk(self, chunk: Chunk, results: ResultRows) -> None:
        rows = []
        for record, result in zip(chunk.select_cells({"image_id"}), results, strict=True):
            if result["error"] is None:
                try:
                    image_id = self._features.resolve_id(parse_image_id(unwrap_record(record)))
                    rows.append(self._write_caption(image_id, result))
                except RowError as error:
                    self._stats.success_count -= 1
                    self._stats.record_error(f"row {result['row']}: {error}")
        if self._table_writer:
            self._table_writer.write_chunk(Chunk(range(len(rows)), [{} for _ in rows]), rows)

    @abstractmethod
    def _write_caption(self, image_id: str, result: dict[str, Any]) -> dict[str, Any]:
        """Write any file for `result`, whose image has the stored id `image_id`, and return its row in the table."""

    def _claim_key(self, key: object, image_id: str) -> None:
        """Raise RowError if `key`, which identifies `image_id` in the output, already identifies another image."""
        first_id = self._image_id_by_key.setdefault(key, image_id)
        if first_id != image_id:
            raise RowError(
                f"the images {format_value(first_id)} and {format_value(image_id)} would both be {key} in the output; "
                "rename one"
            )


class CocoWriter(DatasetWriter):
    def _write_caption(self, image_id: str, result: dict[str, Any]) -> dict[str, Any]:
        numeric_id = parse_numeric_id(image_id)
        coco_id = image_id if numeric_id is None else numeric_id
        self._claim_key(coco_id, image_id)
        return {"image_id": coco_id, "caption": result["caption"]}


def build_image_folder_schema(output_schema: pa.Schema) -> pa.Schema:
    fields = [output_schema.field(name) for name in _IMAGE_FOLDER_COLUMNS if name in output_schema.names]
    return pa.schema([(FILE_NAME_COLUMN, pa.string()), ("image_id", pa.string()), *fields])


def validate_image_folder(directory: Path) -> None:
    """Raise ComproError if a file in `directory` would make `datasets` load the images without their captions."""
    for path in list_visible_files(directory):
        match = _SPLIT_KEYWORD_PATTERN.search(path.relative_to(directory).as_posix())
        if match:
            raise ComproError(
                f"datasets would take {match[0]!r} in {path} for a split, and load no captions; give images as the "
                "input and a new directory as -o, to which they are copied under names that it accepts"
            )


class ImageFolderWriter(DatasetWriter):
    """Writes the metadata file of `directory`, and copies there each of `images` that is elsewhere."""

    def __init__(
        self,
        pipeline: CaptionPipeline,
        stats: JobStats,
        table_writer: TableWriter,
        images: ImageSet,
        directory: OutputDirectory,
        temporary_path: Path,
    ) -> None:
        super().__init__(pipeline, stats, table_writer)
        self._images = images
        self._id_resolver = ImageIdResolver(images, str(images.source))
        self._directory = directory
        self._temporary_path = temporary_path
        self._file_names: dict[str, str] = {}

    def _write_caption(self, image_id: str, result: dict[str, Any]) -> dict[str, Any]:
        if image_id not in self._file_names:
            self._file_names[image_id] = self._add_image(self._id_resolver.resolve_id(image_id))
        return result | {FILE_NAME_COLUMN: self._file_names[image_id], "image_id": image_id}

    def _add_image(self, image_id: str) -> str:
        """Return the file name of `image_id` in the directory, after copying the image if necessary."""
        file = self._images[image_id]
        relative_path = self._directory.find_relative_path(file) if isinstance(file, Path) else None
        name = (relative_path or self._copy_image(image_id, file)).as_posix()
        # `datasets` reads a backslash as a separator, and "::" as a chain of URLs.
        if escape_undecodable_bytes(name) != name or "\\" in name or "::" in name:
            raise RowError(f"datasets cannot open the file name {format_value(name)}; rename the image")
        return name

    def _copy_image(self, image_id: str, file: ImageFile) -> Path:
        assert isinstance(file, Path | TarMember)
        name = _SPLIT_KEYWORD_PATTERN.sub(lambda match: match[0].capitalize(), image_id + Path(file.name).suffix)
        relative_path = self._directory.parse_name(name)
        self._claim_key(relative_path, image_id)
        with file.open("rb") as source, self._temporary_path.open("wb") as destination:
            shutil.copyfileobj(source, destination)
        path = self._directory.path / relative_path
        if os.path.lexists(path):
            # An interrupted run, or another job on the same images, has copied it.
            if not (path.is_file() and filecmp.cmp(self._temporary_path, path, shallow=False)):
                raise RowError(f"{path} exists and differs from {file}; remove it, or choose another output")
        else:
            sync_file(self._temporary_path)
            self._directory.move_file(self._temporary_path, relative_path)
        return relative_path


class SidecarWriter(DatasetWriter):
    """Writes the sidecars of `directory` to `staged_directory`: one text file per image, one caption per line."""

    def __init__(
        self, pipeline: CaptionPipeline, stats: JobStats, directory: OutputDirectory, staged_directory: Path
    ) -> None:
        super().__init__(pipeline, stats)
        self._images = pipeline.config.features if isinstance(pipeline.config.features, ImageSet) else None
        self._directory = directory
        self._staged_directory = OutputDirectory(staged_directory)
        input_paths = pipeline.list_input_paths()
        self._input_paths = {path.resolve() for path in input_paths if path.suffix.lower() == _SIDECAR_SUFFIX}
        # An interrupted run's captions are written again, from its journal.
        shutil.rmtree(staged_directory, ignore_errors=True)
        staged_directory.mkdir()

    def _write_caption(self, image_id: str, result: dict[str, Any]) -> dict[str, Any]:
        relative_path = self._derive_sidecar_path(image_id)
        self._claim_key(relative_path, image_id)
        path = self._directory.path / relative_path
        if self._input_paths and path.resolve() in self._input_paths:
            raise RowError(f"its sidecar {path} is an input of this job; rename that file")
        self._staged_directory.append_line(relative_path, " ".join(result["caption"].splitlines()))
        return result

    def _derive_sidecar_path(self, image_id: str) -> Path:
        file = self._images[image_id] if self._images else None
        image_path = self._directory.find_relative_path(file) if isinstance(file, Path) else None
        if image_path:
            return image_path.with_suffix(_SIDECAR_SUFFIX)
        # In other projects' feature files, an id may be a whole file name.
        stem = image_id if self._images else remove_image_suffix(image_id)
        return self._directory.parse_name(stem + _SIDECAR_SUFFIX)
