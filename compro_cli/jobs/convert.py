"""The `convert` job: imports a detector's feature files into one HDF5 file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from compro_cli.errors import ComproError, RowError
from compro_cli.features.image_features import ImageFeatures, read_classes
from compro_cli.features.importers import find_feature_files, iterate_entries
from compro_cli.features.store import write_features
from compro_cli.progress import JobStats, create_progress_bar, log
from compro_cli.storage.files import hash_file_contents, hash_file_metadata, validate_output_file
from compro_cli.storage.journal import Journal
from compro_cli.storage.resumable import open_resumable_output

_IMAGES_PER_TRANSACTION = 32
_DIMENSION_SAMPLE_SIZE = 16


@dataclass(frozen=True, slots=True)
class ConvertJob:
    source_path: Path
    output_path: Path
    classes_path: Path | None = None
    overwrite: bool = False


def run_convert_job(job: ConvertJob) -> JobStats:
    """Convert the features at `job.source_path`, resuming an interrupted run that had the same inputs."""
    feature_paths = find_feature_files(job.source_path)
    classes_paths = [job.classes_path] if job.classes_path else []
    validate_output_file(job.output_path, feature_paths + classes_paths, job.overwrite)
    fingerprint = {"source": hash_file_metadata(feature_paths), "classes": hash_file_contents(classes_paths)}
    stats = JobStats()
    with open_resumable_output(job.output_path, fingerprint, "images", overwrite=job.overwrite) as output:
        _import_missing_images(output.journal, feature_paths, read_classes(job.classes_path), stats)
        if len(output.journal) == 0:
            raise ComproError(f"{job.source_path} has no valid image")
        write_features(output.path, _iterate_unique_images(output.journal, job.classes_path, stats), extractor=None)
    return stats


def _infer_feature_dim(feature_paths: list[Path]) -> int | None:
    """Return the most common feature dimension of the first valid images, or None if there is no valid image.

    No format stores the dimension, so a truncated row may still decode, with a smaller one.
    """
    dimension_counts: Counter[int] = Counter()
    for entry in chain.from_iterable(map(iterate_entries, feature_paths)):
        with suppress(RowError):
            dimension_counts[entry.decode_image(class_names=None).features.shape[1]] += 1
        if dimension_counts.total() == _DIMENSION_SAMPLE_SIZE:
            break
    return max(dimension_counts, key=dimension_counts.__getitem__, default=None)


def _import_missing_images(
    journal: Journal, feature_paths: list[Path], class_names: list[str] | None, stats: JobStats
) -> None:
    """Decode each image of `feature_paths` that is not in `journal`, and write it there."""
    feature_dim = _infer_feature_dim(feature_paths)
    entries = chain.from_iterable(map(iterate_entries, feature_paths))
    total_bytes = sum(path.stat().st_size for path in feature_paths)
    pending_payloads: dict[int, bytes] = {}
    with create_progress_bar("converting", "bytes", total_bytes) as progress_bar:
        for entry_index, entry in enumerate(entries):
            if entry_index not in journal:
                try:
                    pending_payloads[entry_index] = entry.decode_image(class_names, feature_dim).to_bytes()
                except RowError as error:
                    stats.record_error(str(error))
            if len(pending_payloads) == _IMAGES_PER_TRANSACTION:
                journal.write_payloads(pending_payloads)
                pending_payloads.clear()
            progress_bar.update(entry.byte_count)
    journal.write_payloads(pending_payloads)


def _iterate_unique_images(journal: Journal, classes_path: Path | None, stats: JobStats) -> Iterator[ImageFeatures]:
    """Yield the first image with each id in `journal`, and record each duplicate as an error in `stats`."""
    seen_ids = set()
    unlabeled_count = 0
    with create_progress_bar("writing", "images", len(journal)) as progress_bar:
        for image in map(ImageFeatures.from_bytes, journal.iterate_payloads()):
            if image.image_id in seen_ids:
                stats.record_error(f"image {image.image_id} is duplicated; its first occurrence is kept")
            else:
                seen_ids.add(image.image_id)
                stats.success_count += 1
                unlabeled_count += image.labels is None
                yield image
            progress_bar.update()
    if classes_path and unlabeled_count:
        log.warning(
            "--classes %s had no effect on %d images, which store no readable class scores or ids",
            classes_path,
            unlabeled_count,
        )
