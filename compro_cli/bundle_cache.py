"""Resolves `--model` to a checkpoint or a bundle, and exports a checkpoint on first use."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compro_cli.assets import STARTERS
from compro_cli.errors import ComproError
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import BundleManifest, CheckpointManifest, ModelSize, Precision, hash_checkpoint
from compro_cli.progress import log
from compro_cli.storage.cache_directory import get_cache_directory, hash_package_sources
from compro_cli.storage.files import validate_output_directory
from compro_cli.storage.locks import acquire_lock


@dataclass(frozen=True, slots=True)
class CachedBundle(Bundle):
    """A bundle in the user's cache. It gains the graphs of each precision when they are first required."""

    checkpoint_directory: Path

    def require_precision(self, precision: Precision) -> None:
        def is_missing() -> bool:
            return precision not in BundleManifest.load(self.directory).precisions

        if is_missing():
            with _lock_bundle(self.directory):
                if is_missing():  # Another process may have exported it while this one waited for the lock.
                    log.info("exporting the %s graphs to %s", precision, self.directory)
                    _create_exporter(self.checkpoint_directory).add_precision(self.directory, precision)


def resolve_checkpoint(model: str) -> Path:
    """Return the directory that `model` names: a starter's size, or a path."""
    return STARTERS / model if model in list(ModelSize) else Path(model)


def load_bundle(model: str) -> Bundle:
    """Return the bundle of `model`, which is a starter's size, a checkpoint directory or a bundle directory."""
    directory = resolve_checkpoint(model)
    if BundleManifest.exists_in(directory):
        return Bundle.load(directory)
    if CheckpointManifest.exists_in(directory):
        return load_cached_bundle(directory)
    raise ComproError(
        f"--model is {model}; expected {', '.join(ModelSize)}, or the directory of a checkpoint or a bundle"
    )


def load_cached_bundle(checkpoint_directory: Path, overwrite: bool = False) -> CachedBundle:
    """Return the checkpoint's bundle in the user's cache, where it is exported only once unless `overwrite`."""
    directory = _get_bundle_directory(checkpoint_directory)
    if overwrite or not BundleManifest.exists_in(directory):
        with _lock_bundle(directory):
            if overwrite or not BundleManifest.exists_in(directory):
                log.info("exporting to %s", directory)
                _create_exporter(checkpoint_directory).write_bundle(directory, (), overwrite=True)
    return CachedBundle(directory, BundleManifest.load(directory), checkpoint_directory.absolute())


def export_bundle(
    checkpoint_directory: Path, output_directory: Path, precisions: Iterable[Precision], overwrite: bool
) -> None:
    validate_output_directory(output_directory, BundleManifest.FILE, overwrite)
    log.info("exporting to %s", output_directory)
    _create_exporter(checkpoint_directory).write_bundle(output_directory, precisions, overwrite)


def _get_bundle_directory(checkpoint_directory: Path) -> Path:
    size = CheckpointManifest.load(checkpoint_directory).config.size
    cache_key = f"{size}-{hash_checkpoint(checkpoint_directory)}-{hash_exporter(size)}"
    return get_cache_directory() / cache_key


def _lock_bundle(directory: Path) -> AbstractContextManager[None]:
    return acquire_lock(directory.with_suffix(".lock"), directory)


def hash_exporter(size: ModelSize) -> str:
    """Hash what a bundle depends on besides its checkpoint: the exporter's source and GPT-2's revision."""
    source_hash = hash_package_sources("compro_cli.export", "compro_cli.onnx_graphs")
    return f"{source_hash}-{size.revision[:8]}"


def _create_exporter(checkpoint_directory: Path) -> Any:
    from compro_cli.export.bundle import BundleExporter  # Imports torch, which captioning does not otherwise need.

    return BundleExporter.from_checkpoint(checkpoint_directory)
