"""The `controls` job: sample a table of distinct controls for each image."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from compro_cli.datasets.annotations import AnnotationSource, read_annotations
from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.cache import extract_cached_features
from compro_cli.extraction.image_sets import contains_images, find_images
from compro_cli.features.store import FeatureSource, FeatureStore
from compro_cli.formats.manifests import LengthLevels
from compro_cli.progress import JobStats, create_progress_bar, log
from compro_cli.signals.sampler import AnnotationSampler, ControlSampler, RegionSampler, SetSampler
from compro_cli.storage.files import validate_output_file
from compro_cli.storage.staging import open_staging_directory
from compro_cli.tables.chunk import Chunk
from compro_cli.tables.formats import TableFormat
from compro_cli.tables.image_ids import Shard
from compro_cli.tables.messages import format_value
from compro_cli.tables.readers import ArrowTable
from compro_cli.tables.writers import ResultRows, TableWriter, open_writer

_IMAGES_PER_CHUNK = 256
_IMAGE_ID_SCHEMA = pa.schema({"image_id": pa.string()})


@dataclass(frozen=True, slots=True)
class ControlsJob:
    features: FeatureSource
    annotations: AnnotationSource  # Without paths, the sets are sampled from the stored regions.
    output_path: Path | None  # None is standard output.
    output_format: TableFormat
    rows_per_image: int
    seed: int
    signals: tuple[str, ...]
    length_levels: LengthLevels
    device: str = "auto"  # Used only if `features` is a path of images, and there are no annotations.
    overwrite: bool = False


@dataclass(frozen=True, slots=True)
class _SetSource:
    """The images to sample controls for, and the origin of their region sets."""

    image_ids: Sequence[str]
    input_paths: Sequence[Path]
    schema: pa.Schema
    create_sampler: Callable[[str], SetSampler]  # Takes an image id.


def run_controls_job(job: ControlsJob) -> JobStats:
    """Write up to `job.rows_per_image` controls for each image, and return the counts of rows and errors."""
    stats = JobStats()
    with ExitStack() as stack:
        source = _read_annotated_sets(job, stats) if job.annotations.paths else stack.enter_context(_open_regions(job))
        sampler = ControlSampler(job.length_levels.ranges, job.signals, source.schema)
        writer = stack.enter_context(_open_output(job, source.input_paths, sampler.schema))
        _write_controls(job, source, sampler, writer, stats)
    return stats


@contextmanager
def _open_regions(job: ControlsJob) -> Iterator[_SetSource]:
    features = job.features
    if contains_images(features.path):
        features = extract_cached_features(find_images(features.path), None, Shard(), job.device)
    with FeatureStore(features) as store:
        yield _SetSource(
            store.image_ids,
            list(store.file_paths),
            RegionSampler.schema,
            lambda image_id: RegionSampler(store.read_image(image_id)),
        )


def _read_annotated_sets(job: ControlsJob, stats: JobStats) -> _SetSource:
    """Return the images that have an annotated object. No image is decoded."""
    if contains_images(job.features.path):
        images = find_images(job.features.path)
        image_ids = list(images)
        input_paths = images.list_input_paths()
    else:
        with FeatureStore(job.features) as store:
            image_ids = store.image_ids
            input_paths = list(store.file_paths)
    annotations_by_id = read_annotations(job.annotations, image_ids, str(job.features.path), stats)
    annotated_ids = {image_id for image_id, annotations in annotations_by_id.items() if annotations.boxes}
    if not annotated_ids:
        raise ComproError(f"--annotations has no valid box for any image in {job.features.path}")
    skipped_ids = [image_id for image_id in image_ids if image_id not in annotated_ids]
    if skipped_ids:
        log.warning(
            "%d images have no annotated object, and so no rows: %s", len(skipped_ids), format_value(skipped_ids)
        )
    return _SetSource(
        [image_id for image_id in image_ids if image_id in annotated_ids],
        [*input_paths, *job.annotations.list_files()],
        AnnotationSampler.schema,
        lambda image_id: AnnotationSampler(annotations_by_id[image_id]),
    )


@contextmanager
def _open_output(job: ControlsJob, input_paths: Sequence[Path], control_schema: pa.Schema) -> Iterator[TableWriter]:
    id_table = ArrowTable(_IMAGE_ID_SCHEMA.empty_table())
    run_metadata = {"seed": job.seed, "levels": job.length_levels.ranges}
    with ExitStack() as stack:
        staged_path = None
        if job.output_path:
            validate_output_file(job.output_path, [job.features.path, *input_paths], job.overwrite)
            staged_path = stack.enter_context(
                open_staging_directory(job.output_path, overwrite=job.overwrite)
            ).output_path
        yield stack.enter_context(open_writer(staged_path, job.output_format, id_table, control_schema, run_metadata))


def _write_controls(
    job: ControlsJob, source: _SetSource, sampler: ControlSampler, writer: TableWriter, stats: JobStats
) -> None:
    incomplete_image_count = 0
    with create_progress_bar("sampling", "images", len(source.image_ids)) as progress_bar:
        for chunk_start in range(0, len(source.image_ids), _IMAGES_PER_CHUNK):
            image_ids: list[str] = []
            rows = ResultRows()
            for image_id in source.image_ids[chunk_start : chunk_start + _IMAGES_PER_CHUNK]:
                # Seeding per image makes its rows independent of the other images.
                rng = np.random.default_rng([job.seed, zlib.crc32(image_id.encode())])
                try:
                    image_rows = sampler.sample_rows(source.create_sampler(image_id), job.rows_per_image, rng)
                except RowError as error:
                    stats.record_error(str(error))
                else:
                    rows += image_rows
                    image_ids += [image_id] * len(image_rows)
                    incomplete_image_count += len(image_rows) < job.rows_per_image
                progress_bar.update()
            row_indices = range(stats.success_count, stats.success_count + len(rows))
            writer.write_chunk(Chunk(row_indices, pa.record_batch([image_ids], _IMAGE_ID_SCHEMA)), rows)
            stats.success_count += len(rows)
    if incomplete_image_count:
        log.warning(
            "%d images have fewer distinct controls than --per-image %d, and so have fewer rows",
            incomplete_image_count,
            job.rows_per_image,
        )
