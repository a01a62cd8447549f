"""The `cache` job: list and delete the entries of the user's cache."""

import os
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from compro_cli.bundle_cache import hash_exporter
from compro_cli.extraction.cache import FEATURE_CACHE_SUBDIRECTORY, compute_entry_prefix, is_entry_in_use
from compro_cli.extraction.graph_cache import list_graph_directories
from compro_cli.formats.manifests import ModelSize
from compro_cli.storage.cache_directory import get_cache_directory
from compro_cli.storage.files import STAGING_SUFFIX
from compro_cli.storage.locks import is_locked

_LOCK_SUFFIX = ".lock"


@dataclass(frozen=True, slots=True)
class CacheEntry:
    name: str  # Its path in the cache directory.
    paths: list[Path]  # Its directory, its lock file and its staging directory, where they exist.
    byte_count: int
    is_usable: bool  # Whether this version can use it.


def list_cache_entries() -> list[CacheEntry]:
    """Return the bundles, the extraction models, the image features and anything else in the cache, by name."""
    root = get_cache_directory()
    feature_directory = root / FEATURE_CACHE_SUBDIRECTORY
    graph_directories = list_graph_directories()
    parents = {root, feature_directory, *(directory.parent for directory in graph_directories)}
    paths_by_entry = defaultdict(list)
    for path in (path for parent in parents for path in parent.glob("*") if path not in parents):
        entry_path = path.with_suffix("") if path.suffix in (_LOCK_SUFFIX, STAGING_SUFFIX) else path
        paths_by_entry[entry_path].append(path)

    bundle_suffixes = tuple(f"-{hash_exporter(size)}" for size in ModelSize)
    feature_prefix = compute_entry_prefix()
    entries = []
    for path, paths in sorted(paths_by_entry.items()):
        is_current = (
            path in graph_directories
            or (path.parent == root and path.name.endswith(bundle_suffixes))
            or (path.parent == feature_directory and path.name.startswith(feature_prefix))
        )
        byte_count = sum(map(_count_bytes, paths))
        entries.append(CacheEntry(path.relative_to(root).as_posix(), paths, byte_count, is_current and path.is_dir()))
    return entries


def delete_cache_entry(entry: CacheEntry) -> bool:
    """Delete `entry` and return True, unless a running job has locked it."""
    if any(is_locked(path) if path.suffix == _LOCK_SUFFIX else is_entry_in_use(path) for path in entry.paths):
        return False
    for path in entry.paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return True


def _count_bytes(path: Path) -> int:
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    return sum(Path(directory, name).lstat().st_size for directory, _, names in os.walk(path) for name in names)
