"""The `report` job: writes captions, their regions and their images to one HTML page."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compro_cli.evaluation.caption_table import CaptionTable
from compro_cli.evaluation.report import ReportRowBuilder
from compro_cli.evaluation.report_page import write_report_page
from compro_cli.evaluation.thumbnails import generate_thumbnails
from compro_cli.extraction.cache import extract_cached_features
from compro_cli.extraction.image_sets import find_images
from compro_cli.features.store import FeatureSource, FeatureStore
from compro_cli.formats.manifests import LengthRanges
from compro_cli.progress import JobStats
from compro_cli.storage.files import validate_output_file
from compro_cli.storage.staging import open_staging_directory
from compro_cli.tables.cells import Row
from compro_cli.tables.image_ids import ImageIdResolver, Shard
from compro_cli.tables.readers import open_table


@dataclass(frozen=True, slots=True)
class ReportJob:
    table_path: Path
    image_source: Path  # A directory of images or tar files, a tar file, or a text file of paths.
    output_path: Path
    features: FeatureSource | None = None  # None uses the feature cache, extracting any images that it lacks.
    defaults: Row | None = None  # The default controls of the caption job. They override the table's metadata.
    length_ranges: LengthRanges | None = None  # None uses the table's metadata.
    # Fields of RegionOptions. Those that are not None override the table's metadata.
    region_options: dict[str, Any] = field(default_factory=dict)
    overwrite: bool = False
    device: str = "auto"  # Used only for feature extraction.


def run_report_job(job: ReportJob) -> JobStats:
    """Write the page of `job` and return its counts.

    The errors are the rows and images that cannot be displayed. A non-compliant caption is not an error.
    """
    images = find_images(job.image_source)
    stats = JobStats()
    with open_table(job.table_path, required_column="caption") as table:
        validate_output_file(job.output_path, [*table.file_paths, *images.list_input_paths()], job.overwrite)
        caption_table = CaptionTable(table, job.length_ranges, job.defaults)
        region_options = caption_table.resolve_region_options(job.region_options)
        feature_source = job.features or extract_cached_features(
            images, table, Shard(), job.device, region_options, caption_table.defaults
        )
        with FeatureStore(feature_source) as features:
            validate_output_file(job.output_path, features.file_paths, job.overwrite)
            image_resolver = ImageIdResolver(images, str(job.image_source))
            row_builder = ReportRowBuilder(features, image_resolver, region_options, caption_table.checker, stats)
            rows = [row_builder.build_row(row_index, record) for row_index, record in caption_table.iterate_records()]

    displayed_images = {row.thumbnail_id: images[row.thumbnail_id] for row in rows if row.thumbnail_id is not None}
    with open_staging_directory(job.output_path, overwrite=job.overwrite) as staging:
        write_report_page(staging.output_path, job.table_path.name, rows, generate_thumbnails(displayed_images, stats))
    stats.success_count = len(rows)
    return stats
