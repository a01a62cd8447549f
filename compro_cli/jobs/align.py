"""The `align` job: converts plain captions to train, val and test tables with boxes for their noun phrases."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from compro_cli.datasets.annotations import AnnotationSource, ImageAnnotations, read_annotations
from compro_cli.datasets.captions import read_captions
from compro_cli.datasets.common import GroundedCaption
from compro_cli.datasets.image_names import match_image_names
from compro_cli.devices import count_usable_cores
from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.aligner import CaptionAligner
from compro_cli.extraction.config import describe_extraction
from compro_cli.extraction.image_sets import ImageSet, find_images
from compro_cli.extraction.images import read_image
from compro_cli.extraction.tasks import ExtractionTask, hash_image_files
from compro_cli.formats.manifests import LengthLevels
from compro_cli.parallel import map_in_threads
from compro_cli.progress import JobStats, create_progress_bar, log
from compro_cli.storage.files import list_visible_files, validate_output_file
from compro_cli.storage.journal import Journal
from compro_cli.storage.resumable import open_resumable_output
from compro_cli.storage.staging import open_staging_directory
from compro_cli.tables.image_ids import Shard
from compro_cli.tables.messages import format_value
from compro_cli.text.words import count_words, normalize_unicode
from compro_cli.training.split_tables import TABLE_FILE_NAMES, write_split_tables

_CELL_NAMES = ("image_id", "boxes", "image_size", "labels")
_MAX_THREAD_COUNT = 16  # Tagging holds the GIL, which limits the use of more threads.


@dataclass(frozen=True, slots=True)
class AlignJob:
    image_source: Path
    captions_path: Path
    output_directory: Path
    annotations: AnnotationSource
    length_levels: LengthLevels
    holdout_fraction: float  # Of the images without a split, for each of val and test.
    shard: Shard = field(default_factory=Shard)
    device: str = "auto"
    overwrite: bool = False


@dataclass(slots=True)
class _AlignmentTask:
    image_id: str
    split: str | None
    captions: list[str] = field(default_factory=list)
    annotations: ImageAnnotations = field(default_factory=lambda: ImageAnnotations(size=None))


def run_align_job(job: AlignJob) -> tuple[dict[str, int], JobStats]:
    """Write the tables of `job`, resuming an interrupted run. Return {split: row count}, and the image counts."""
    stats = JobStats()
    output_paths = _build_output_paths(job.output_directory, job.shard)
    caption_paths = list_visible_files(job.captions_path)
    for path in output_paths.values():
        validate_output_file(path, caption_paths, job.overwrite)
    images = find_images(job.image_source)
    tasks = _create_tasks(job, images, stats)
    fingerprint = {
        "shard": str(job.shard),
        "captions, images or annotations": _hash_inputs(tasks, images),
        "models": describe_extraction(),
    }
    with ExitStack() as stack:
        # The train table has the journal, and is committed last.
        output = stack.enter_context(
            open_resumable_output(output_paths["train"], fingerprint, "images", overwrite=job.overwrite)
        )
        staged_paths = {"train": output.path}
        for split in ("val", "test"):
            staging = stack.enter_context(open_staging_directory(output_paths[split], overwrite=job.overwrite))
            staged_paths[split] = staging.output_path
        _align_missing_images(tasks, images, output.journal, job.device, stats)
        stats.success_count = len(output.journal)
        if tasks and not stats.success_count:
            raise ComproError(f"none of the captioned images in {job.image_source} can be read")
        captions = _iterate_grounded_captions(tasks, output.journal)
        return write_split_tables(captions, _CELL_NAMES, staged_paths, job.length_levels), stats


def _build_output_paths(output_directory: Path, shard: Shard) -> dict[str, Path]:
    """Return {split: file to write}. With several shards, each table is a directory with one file per shard."""
    table_paths = {split: output_directory / file_name for split, file_name in TABLE_FILE_NAMES.items()}
    if shard.count == 1:
        return table_paths
    suffix = f"-of-{shard.count}.parquet"
    for table_path in table_paths.values():
        for path in list_visible_files(table_path):
            if not path.name.endswith(suffix):
                raise ComproError(f"{path} is not from a run with {shard.count} shards; choose another output")
    return {split: table_path / f"{shard.index}{suffix}" for split, table_path in table_paths.items()}


def _create_tasks(job: AlignJob, images: ImageSet, stats: JobStats) -> list[_AlignmentTask]:
    """Return a task for each image of the shard that has captions."""
    # Every shard reads all inputs, so only the first counts their errors.
    input_stats = stats if job.shard.index == 0 else JobStats()
    tasks = _match_captions(job, images, input_stats)
    if len(tasks) < len(images):
        log.warning("skipping %d images that have no caption in %s", len(images) - len(tasks), job.captions_path)
    for image_id, annotations in read_annotations(job.annotations, images, str(job.image_source), input_stats).items():
        if image_id in tasks:
            tasks[image_id].annotations = annotations
    _assign_splits([task for task in tasks.values() if task.split is None], job.holdout_fraction)
    return [task for task in tasks.values() if task.image_id in job.shard]


def _match_captions(job: AlignJob, images: ImageSet, stats: JobStats) -> Mapping[str, _AlignmentTask]:
    entries = read_captions(job.captions_path, stats)
    image_ids = match_image_names((entry.name for entry in entries), images, str(job.image_source))
    if all(isinstance(match, RowError) for match in image_ids.values()):
        raise ComproError(f"no image of {job.captions_path} was found: {image_ids[entries[0].name]}")
    tasks: dict[str, _AlignmentTask] = {}
    for entry in entries:
        image_id = image_ids[entry.name]
        if isinstance(image_id, RowError):
            stats.record_error(f"{job.captions_path}: {image_id}")
            continue
        task = tasks.setdefault(image_id, _AlignmentTask(image_id, entry.split))
        image_location = f"{job.captions_path}, image {format_value(entry.name)}"
        for caption in entry.captions:
            if task.split != entry.split:
                stats.record_error(f"{image_location}: split is {entry.split}, but an earlier entry has {task.split}")
            elif count_words(caption):
                task.captions.append(" ".join(normalize_unicode(caption).split()))
            else:
                stats.record_error(f"{image_location}: the caption {format_value(caption)} has no word")
    return tasks


def _assign_splits(tasks: list[_AlignmentTask], holdout_fraction: float) -> None:
    """Set the split of each of `tasks` by the hash of its image id, which does not depend on the input order."""
    holdout_count = min(math.ceil(holdout_fraction * len(tasks)), len(tasks) // 3)
    splits = ["val"] * holdout_count + ["test"] * holdout_count + ["train"] * (len(tasks) - 2 * holdout_count)
    shuffled_tasks = sorted(tasks, key=lambda task: hashlib.sha256(task.image_id.encode()).digest())
    for task, split in zip(shuffled_tasks, splits, strict=True):
        task.split = split


def _hash_inputs(tasks: list[_AlignmentTask], images: ImageSet) -> str:
    digest = hashlib.sha256()
    content_hashes = hash_image_files(ExtractionTask(task.image_id, images[task.image_id]) for task in tasks)
    for task, content_hash in zip(tasks, content_hashes, strict=True):
        image_hash = None if isinstance(content_hash, RowError) else content_hash
        digest.update(repr((task.image_id, image_hash, task.captions, task.annotations)).encode())
    return digest.hexdigest()[:16]


def _align_missing_images(
    tasks: list[_AlignmentTask], images: ImageSet, journal: Journal, device_name: str, stats: JobStats
) -> None:
    """Align each of `tasks` whose index is not in `journal`, and write the result there."""
    pending_indices = [index for index in range(len(tasks)) if index not in journal]
    if not pending_indices:
        return
    aligner = CaptionAligner(device_name)

    def align_image(task_index: int) -> bytes:
        task = tasks[task_index]
        image = read_image(images[task.image_id])
        phrases_per_caption = aligner.align_captions(image, task.captions, task.annotations)
        return json.dumps([task_index, image.size, phrases_per_caption]).encode()

    thread_count = min(count_usable_cores(), _MAX_THREAD_COUNT)
    with (
        closing(map_in_threads(align_image, pending_indices, thread_count, 2 * thread_count)) as payloads,
        create_progress_bar("aligning", "images", len(tasks), len(tasks) - len(pending_indices)) as progress_bar,
    ):
        for index, payload in zip(pending_indices, payloads, strict=True):
            if isinstance(payload, RowError):
                stats.record_error(str(payload))
            else:
                journal.write_payloads({index: payload})
            progress_bar.update()


def _iterate_grounded_captions(tasks: list[_AlignmentTask], journal: Journal) -> Iterator[GroundedCaption]:
    with create_progress_bar("writing", "images", len(journal)) as progress_bar:
        for task_index, image_size, phrases_per_caption in map(json.loads, journal.iterate_payloads()):
            task = tasks[task_index]
            assert task.split is not None
            for caption, phrases in zip(task.captions, phrases_per_caption, strict=True):
                spans, labels, box_sets = ([phrase[index] for phrase in phrases] for index in range(3))
                cells = {"image_id": task.image_id, "boxes": box_sets, "image_size": image_size, "labels": labels}
                yield GroundedCaption(task.split, caption, spans, cells)
            progress_bar.update()
