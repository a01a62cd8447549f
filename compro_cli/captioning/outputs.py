"""Opens the writer and the journal of a caption job, for each output format."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from compro_cli.captioning.config import PipelineConfig
from compro_cli.captioning.dataset_writers import (
    COCO_SCHEMA,
    CocoWriter,
    ImageFolderWriter,
    SidecarWriter,
    build_image_folder_schema,
    validate_image_folder,
)
from compro_cli.captioning.pipeline import CaptionPipeline
from compro_cli.errors import ComproError
from compro_cli.extraction.image_sets import ImageSet, find_images
from compro_cli.progress import JobStats, log
from compro_cli.storage.files import validate_output_file
from compro_cli.storage.journal import Journal
from compro_cli.storage.output_directory import OutputDirectory
from compro_cli.storage.resumable import open_resumable_output
from compro_cli.tables.formats import DatasetFormat, TableFormat
from compro_cli.tables.readers import ArrowTable
from compro_cli.tables.writers import TableWriter, open_writer


@dataclass(frozen=True, slots=True)
class CaptionOutput:
    path: Path | None  # None is standard output. For sidecars, it is a directory.
    format: TableFormat | DatasetFormat
    overwrite: bool

    def validate_path(self, config: PipelineConfig, input_paths: list[Path]) -> None:
        """Raise ComproError if the output would replace one of `input_paths`, or cannot be written."""
        if self.path is None:
            return
        if self.format is DatasetFormat.TXT:
            if self.path.exists() and not self.path.is_dir():
                raise ComproError(f"output {self.path} is a file; --format txt expects a directory")
            return
        validate_output_file(self.path, input_paths, self.overwrite)
        if self.format is DatasetFormat.IMAGE_FOLDER:
            validate_image_folder(self.path.parent)
        if config.controls_path and self.path.resolve().is_relative_to(config.controls_path.resolve()):
            raise ComproError(
                f"--output {self.path} would become a part of the table in {config.controls_path}; write it elsewhere"
            )

    @contextmanager
    def open_writer(self, pipeline: CaptionPipeline, stats: JobStats) -> Iterator[tuple[TableWriter, Journal | None]]:
        """Yield the writer, and the journal if the output can resume. The output is committed on success."""
        self.validate_path(pipeline.config, pipeline.list_input_paths())
        if self.format is DatasetFormat.TXT:
            yield from self._open_sidecars(pipeline, stats)
            return
        with ExitStack() as stack:
            staged_path = None
            journal = None
            if self.path:
                fingerprint = pipeline.compute_fingerprint()
                output = stack.enter_context(
                    open_resumable_output(self.path, fingerprint, "rows", overwrite=self.overwrite)
                )
                staged_path = output.path
                journal = output.journal
            yield stack.enter_context(self._open_file_writer(staged_path, pipeline, stats)), journal

    @contextmanager
    def _open_file_writer(self, path: Path | None, pipeline: CaptionPipeline, stats: JobStats) -> Iterator[TableWriter]:
        if isinstance(self.format, TableFormat):
            metadata = pipeline.build_metadata()
            with open_writer(path, self.format, pipeline.table, pipeline.output_schema, metadata) as writer:
                yield writer
        elif self.format is DatasetFormat.COCO:
            with _open_result_writer(path, TableFormat.JSON, COCO_SCHEMA) as writer:
                yield CocoWriter(pipeline, stats, writer)
        else:
            assert self.path and path
            directory = OutputDirectory(self.path.parent)
            images = _find_folder_images(pipeline.config, directory.path)
            schema = build_image_folder_schema(pipeline.output_schema)
            with _open_result_writer(path, TableFormat.JSONL, schema) as writer:
                yield ImageFolderWriter(pipeline, stats, writer, images, directory, path.with_name("image"))

    def _open_sidecars(self, pipeline: CaptionPipeline, stats: JobStats) -> Iterator[tuple[TableWriter, Journal]]:
        assert self.path
        directory = OutputDirectory(self.path)

        def commit_sidecars(staged_directory: Path) -> None:
            kept_count = directory.merge_files(staged_directory, self.overwrite, stats)
            if kept_count:
                log.warning("%d existing sidecars were kept; pass --overwrite to replace them", kept_count)

        # Each shard has a hidden staging directory of its own, so that shards can share the output directory.
        shard = pipeline.config.shard
        staging_name = self.path / f".sidecars-{shard.index}-of-{shard.count}"
        fingerprint = pipeline.compute_fingerprint()
        with open_resumable_output(staging_name, fingerprint, "rows", commit=commit_sidecars) as output:
            yield SidecarWriter(pipeline, stats, directory, output.path), output.journal


def _open_result_writer(
    path: Path | None, format: TableFormat, schema: pa.Schema
) -> AbstractContextManager[TableWriter]:
    """Open a writer for the columns of `schema` alone."""
    return open_writer(path, format, ArrowTable(pa.table({"image_id": []})), schema, {})


def _find_folder_images(config: PipelineConfig, directory: Path) -> ImageSet:
    """Return the images of the job, or those in `directory` if its input is features."""
    if isinstance(config.features, ImageSet):
        return config.features
    try:
        return find_images(directory)
    except ComproError as error:
        raise ComproError(
            f"the input is features, so --format imagefolder needs their images beside the output, but {error}"
        ) from error
