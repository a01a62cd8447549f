"""The `extract` job: write the region features of images to an HDF5 file."""

import hashlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.config import EXTRACTOR, describe_extraction
from compro_cli.extraction.extractor import run_extraction_tasks
from compro_cli.extraction.image_sets import ImageSet
from compro_cli.extraction.tasks import (
    REQUEST_COLUMNS,
    ExtractionTask,
    add_region_requests,
    create_extraction_tasks,
    hash_image_files,
)
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import write_features
from compro_cli.progress import JobStats, log
from compro_cli.signals.column_hints import warn_about_misnamed_columns
from compro_cli.signals.region_options import BoxFormat
from compro_cli.storage.files import validate_output_file
from compro_cli.storage.resumable import open_resumable_output
from compro_cli.tables.id_columns import open_control_table
from compro_cli.tables.image_ids import ImageIdResolver, Shard


@dataclass(frozen=True, slots=True)
class ExtractJob:
    images: ImageSet
    output_path: Path
    box_tables: tuple[Path | pa.Table, ...] = ()
    box_format: BoxFormat = BoxFormat.XYXY
    device: str = "auto"
    overwrite: bool = False
    shard: Shard = field(default_factory=Shard)
    id_column: str | None = None  # Of `box_tables`. None selects image_id, or else file_name.


@dataclass(slots=True)
class ExtractStats(JobStats):
    image_errors: dict[str, str] = field(default_factory=dict)  # {image id: error message}


def run_extract_job(job: ExtractJob) -> ExtractStats:
    """Extract the images of `job`, resuming an interrupted run, and return the counts of images and errors."""
    stats = ExtractStats()
    table_paths = [table for table in job.box_tables if isinstance(table, Path)]
    validate_output_file(job.output_path, [*job.images.list_input_paths(), *table_paths], job.overwrite)
    tasks = create_extraction_tasks(job.images, job.shard)
    _read_box_tables(job, tasks, stats)
    fingerprint = {
        "shard": str(job.shard),
        "boxes": _hash_requests(tasks),
        "images": _hash_images(tasks),
        "models": describe_extraction(),
    }
    # Features go to the journal first, because killing a process corrupts the HDF5 file that it is writing.
    with open_resumable_output(job.output_path, fingerprint, "images", overwrite=job.overwrite) as output:
        pending = {index: task for index, task in enumerate(tasks.values()) if index not in output.journal}
        with closing(run_extraction_tasks(pending, job.device, len(tasks))) as results:
            for index, result in results:
                if isinstance(result, RowError):
                    stats.record_error(str(result))
                    stats.image_errors[pending[index].image_id] = str(result)
                else:
                    output.journal.write_payloads({index: result.to_bytes()})
        stats.success_count = len(output.journal)
        if tasks and not stats.success_count:
            raise ComproError(f"none of the images in {job.images.source} can be read")
        write_features(output.path, map(ImageFeatures.from_bytes, output.journal.iterate_payloads()), EXTRACTOR)
    return stats


def _hash_images(tasks: Mapping[str, ExtractionTask]) -> str:
    """Hash the ids and the file contents of `tasks`, in order."""
    digest = hashlib.sha256()
    for image_id, content_hash in zip(tasks, hash_image_files(tasks.values()), strict=True):
        digest.update(repr((image_id, None if isinstance(content_hash, RowError) else content_hash)).encode())
    return digest.hexdigest()[:16]


def _hash_requests(tasks: Mapping[str, ExtractionTask]) -> str:
    """Hash the boxes and the names of `tasks`, in order."""
    digest = hashlib.sha256()
    for task in tasks.values():
        digest.update(repr((task.describe_boxes(), sorted(task.names))).encode())
    return digest.hexdigest()[:16]


def _read_box_tables(job: ExtractJob, tasks: Mapping[str, ExtractionTask], stats: JobStats) -> None:
    """Add each table's boxes and names to `tasks`, and record its invalid rows in `stats`."""
    id_resolver = ImageIdResolver(job.images, str(job.images.source))
    for source in job.box_tables:
        with open_control_table(source, job.id_column) as table:
            warn_about_misnamed_columns(table.schema.names, REQUEST_COLUMNS)
            for message in add_region_requests(tasks, table, job.shard, id_resolver, job.box_format):
                stats.record_error(f"{source if isinstance(source, Path) else 'boxes'}, {message}")
    if job.box_tables and not any(task.box_requests or task.names for task in tasks.values()):
        log.warning("the --boxes tables have no boxes or names for the images in %s", job.images.source)
