"""The feature cache for commands that are given images in place of features. Each image is extracted once."""

import hashlib
import json
import shutil
import uuid
import weakref
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from filelock import BaseFileLock, FileLock

from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.config import EXTRACTOR, describe_extraction
from compro_cli.extraction.extractor import run_extraction_tasks
from compro_cli.extraction.image_sets import ImageSet
from compro_cli.extraction.tasks import ExtractionTask, add_region_requests, create_extraction_tasks, hash_image_files
from compro_cli.features.image_features import ImageFeatures, RegionOrigin
from compro_cli.features.store import FeatureSource, write_features
from compro_cli.signals.region_options import RegionOptions
from compro_cli.storage.cache_directory import get_cache_directory
from compro_cli.storage.journal import Journal, open_journal
from compro_cli.storage.locks import acquire_lock, is_locked
from compro_cli.storage.staging import open_staging_directory
from compro_cli.tables.cells import Row
from compro_cli.tables.image_ids import ImageIdResolver, Shard
from compro_cli.tables.readers import ArrowTable, Table

# Each source and shard has a directory with a journal of every task so far. A run's features are an HDF5 file in a
# subdirectory, which also holds a lock file for each FeatureSource that refers to it.
FEATURE_CACHE_SUBDIRECTORY = "photos"
_JOURNAL_FILE = "regions.sqlite"
_FEATURE_FILE = "photos.h5"
_WRITER_LOCK_FILE = "lock"
_READER_LOCK_SUFFIX = ".lock"


def compute_entry_prefix() -> str:
    """Return the start of the names of the cache directories that this version can use."""
    return f"{_hash_values(describe_extraction()):x}-"


def is_entry_in_use(directory: Path) -> bool:
    """Return whether a run is writing the cache directory `directory`, or is reading a feature file in it."""
    return any(map(is_locked, [*directory.glob(_WRITER_LOCK_FILE), *directory.glob(f"*/*{_READER_LOCK_SUFFIX}")]))


def extract_cached_features(
    images: ImageSet,
    table: Table | None,
    shard: Shard,
    device: str,
    region_options: RegionOptions | None = None,
    row_defaults: Row | None = None,
) -> FeatureSource:
    """Return the features that `extract --boxes table` would write for `shard` of `images`.

    `row_defaults` apply to the rows of `table`, or to every image if it is None. Only images whose content, boxes or
    unmatched names are new are extracted on `device`. The file is kept for as long as the result is referenced.
    """
    tasks = create_extraction_tasks(images, shard)
    # The caller reports invalid rows when it reads the table.
    add_region_requests(
        tasks,
        table or ArrowTable(pa.table({"image_id": list(images)})),
        shard,
        ImageIdResolver(images, str(images.source)),
        (region_options or RegionOptions()).box_format,
        row_defaults,
    )
    entry_name = f"{compute_entry_prefix()}{_hash_values(images.source.resolve(), shard):x}"
    cache_directory = get_cache_directory() / FEATURE_CACHE_SUBDIRECTORY / entry_name

    with (
        acquire_lock(cache_directory / _WRITER_LOCK_FILE, cache_directory),
        open_journal(cache_directory / _JOURNAL_FILE) as journal,
    ):
        keys, image_errors = _update_journal(journal, list(tasks.values()), device)
        if not keys:
            reason = next(iter(image_errors.values()), f"shard {shard} is empty")
            raise ComproError(f"{images.source} has no readable image; {reason}")
        # Unlike the file's modification time, this is the same after the cache is deleted, so a job can still resume.
        fingerprint = f"{_hash_values(describe_extraction(), keys):x}"
        feature_path = cache_directory / fingerprint / _FEATURE_FILE
        if not feature_path.exists():
            _remove_unused_subdirectories(cache_directory)
            _write_feature_file(feature_path, journal, keys)
        features = FeatureSource(
            feature_path, image_errors=image_errors, fingerprint=fingerprint, file_names=images.derive_file_names()
        )
        _hold_reader_lock(features)
    return features


def _update_journal(
    journal: Journal, tasks: list[ExtractionTask], device: str
) -> tuple[dict[str, int], dict[str, str]]:
    """Extract the `tasks` that are not in `journal`. Return {image id: journal key} and {image id: error message}."""
    content_hashes: dict[int, str] = {}
    image_errors: dict[str, str] = {}
    for index, content_hash in enumerate(hash_image_files(tasks)):
        if isinstance(content_hash, RowError):
            image_errors[tasks[index].image_id] = str(content_hash)
        else:
            content_hashes[index] = content_hash

    keys = {index: _compute_key(journal, tasks[index], content_hash) for index, content_hash in content_hashes.items()}
    pending = {index: tasks[index] for index, key in keys.items() if key not in journal}
    with closing(run_extraction_tasks(pending, device, len(tasks))) as results:
        for index, result in results:
            if isinstance(result, RowError):
                image_errors[tasks[index].image_id] = str(result)
                del keys[index]
            else:
                journal.write_payloads({_hash_values(content_hashes[index]): _encode_detected_labels(result)})
                keys[index] = _compute_key(journal, tasks[index], content_hashes[index])
                journal.write_payloads({keys[index]: result.to_bytes()})
    return {tasks[index].image_id: key for index, key in keys.items()}, image_errors


def _encode_detected_labels(image: ImageFeatures) -> bytes:
    labels = enumerate(image.labels or ())
    return json.dumps([label for index, label in labels if image.get_origin(index) is RegionOrigin.DETECTED]).encode()


def _compute_key(journal: Journal, task: ExtractionTask, content_hash: str) -> int:
    """Hash the file content, the boxes and the unmatched names of `task`, ignoring their order and duplicates.

    `journal` has the detected labels of each content that was extracted. A name that matches one adds no region.
    """
    labels_key = _hash_values(content_hash)
    detected_labels = json.loads(journal.read_range(labels_key, labels_key).get(labels_key, b"[]"))
    return _hash_values(content_hash, task.describe_boxes(), task.list_unmatched_names(detected_labels))


def _write_feature_file(path: Path, journal: Journal, keys: Mapping[str, int]) -> None:
    images = (
        replace(ImageFeatures.from_bytes(journal.read_range(key, key)[key]), image_id=image_id)
        for image_id, key in keys.items()
    )
    with open_staging_directory(path, overwrite=True) as staging:
        write_features(staging.output_path, images, EXTRACTOR)


def _hold_reader_lock(features: FeatureSource) -> None:
    """Prevent other runs from removing the file of `features`, until it is garbage-collected or the process ends."""
    lock_path = features.path.with_name(uuid.uuid4().hex + _READER_LOCK_SUFFIX)
    lock = FileLock(lock_path, thread_local=False)
    lock.acquire()
    weakref.finalize(features, _release_reader_lock, lock)


def _release_reader_lock(lock: BaseFileLock) -> None:
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)


def _remove_unused_subdirectories(directory: Path) -> None:
    for subdirectory in filter(Path.is_dir, directory.iterdir()):
        if not any(map(is_locked, subdirectory.glob(f"*{_READER_LOCK_SUFFIX}"))):
            shutil.rmtree(subdirectory, ignore_errors=True)


def _hash_values(*values: object) -> int:
    """Return a 63-bit hash of `values`, which fits SQLite's signed integer keys."""
    return int.from_bytes(hashlib.sha256(repr(values).encode(errors="replace")).digest()[:8]) >> 1
