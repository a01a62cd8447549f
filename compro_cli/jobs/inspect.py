"""The `inspect` job: describe features, a table, a checkpoint, a bundle or this machine."""

import platform
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from compro_cli.devices import CudaError, Device, count_usable_cores, get_free_cuda_bytes, has_vnni
from compro_cli.engine.session import probe_cuda_device
from compro_cli.errors import ComproError, RowError
from compro_cli.features.statistics import sample_images
from compro_cli.features.store import HDF5_SUFFIXES, FeatureSource, FeatureStore
from compro_cli.formats.manifests import BundleManifest, CheckpointManifest, Precision, hash_checkpoint
from compro_cli.signals.registry import SIGNALS, get_control_columns
from compro_cli.storage.cache_directory import get_cache_directory
from compro_cli.storage.files import list_visible_files
from compro_cli.tables.cells import is_blank
from compro_cli.tables.chunk import normalize_column_name
from compro_cli.tables.formats import find_table_format
from compro_cli.tables.readers import Table, open_table

Properties = dict[str, Any]  # {label: value}, in display order.

_SAMPLED_IMAGE_COUNT = 200
_LISTED_IMAGE_COUNT = 5
_REPORTED_PACKAGES = ("compro", "torch", "transformers", "pyarrow", "h5py")


def describe_path(source: FeatureSource) -> Properties:
    """Describe the bundle, checkpoint, table or features at `source.path`."""
    path = source.path
    if not path.exists():
        raise ComproError(f"{path} does not exist")
    if BundleManifest.exists_in(path):
        bundle = BundleManifest.load(path)
        properties = {"kind": f"bundle, format {bundle.format}", "precisions": ", ".join(Precision)}
        return properties | _describe_model(bundle.checkpoint, bundle.checkpoint_hash)
    if CheckpointManifest.exists_in(path):
        checkpoint = CheckpointManifest.load(path)
        return {"kind": f"checkpoint, format {checkpoint.format}"} | _describe_model(checkpoint, hash_checkpoint(path))
    if find_table_format(path) or not list_visible_files(path, HDF5_SUFFIXES):
        return _describe_table(path)
    return _describe_features(source)


def _describe_model(checkpoint: CheckpointManifest, model_hash: str) -> Properties:
    config = checkpoint.config
    length_ranges = (f"{min_words}-{max_words}" for min_words, max_words in config.length_levels.ranges)
    return {
        "model hash": model_hash,
        "language model": f"GPT-2 {config.size}",
        "preset": checkpoint.training_history.get("preset"),
        "trained": _format_training_stages(checkpoint.training_history) if checkpoint.trained else "no",
        "validation loss": f"{min(checkpoint.validation_losses, default=np.nan):.3f}",
        "signals": ", ".join(config.signals) + (" (each optional)" if config.optional_signals else " (all required)"),
        "grounding": "yes" if config.has_gate else "no",
        "unordered sets": "yes" if config.has_sorter else "no",
        "length levels": ", ".join(length_ranges),
        "features": f"{config.feature_dim} wide, from {checkpoint.extractor or 'an unnamed extractor'}",
        "adapted": "to another detector's features too" if checkpoint.adapted else "no",
    }


def _format_training_stages(training_history: dict[str, Any]) -> str:
    """List the stages of `training_history` in chronological order. Each nests its predecessor under "init"."""
    descriptions = []
    stage: Any = training_history
    while stage and isinstance(stage, dict):
        descriptions.append(f"{stage.get('method', 'references')} (epochs: {stage.get('epochs')})")
        stage = stage.get("init")
    return ", then ".join(reversed(descriptions))


def _describe_features(source: FeatureSource) -> Properties:
    with FeatureStore(source) as store:
        sample = sample_images(store, store.image_ids, _SAMPLED_IMAGE_COUNT)
        region_counts = [len(image.features) for image in sample]
        properties: Properties = {
            "kind": "features",
            "files": len(store.file_paths),
            "images": len(store.image_ids),
            "extractor": store.extractor or "unnamed",
            "width": sample[0].features.shape[1],
            "regions per image": f"{min(region_counts)} to {max(region_counts)}, in {len(sample)} images",
        }
        for image_id in store.image_ids[:_LISTED_IMAGE_COUNT]:
            properties[f"image {image_id}"] = _format_region_labels(store, image_id)
    return properties


def _format_region_labels(store: FeatureStore, image_id: str) -> str:
    """Return the index and label of each region of `image_id`, or the error message if it is unreadable."""
    try:
        image = store.read_image(image_id)
    except RowError as error:
        return str(error)
    labels = image.labels or ["?"] * len(image.features)
    return ", ".join(f"{region_index} {label or '(box)'}" for region_index, label in enumerate(labels))


def _describe_table(path: Path) -> Properties:
    with open_table(path) as table:
        row_counts = _count_rows_by_signal(table)
        control_columns = [name for name in table.schema.names if normalize_column_name(name) in get_control_columns()]
        other_columns = [name for name in table.schema.names if name not in control_columns]
        properties = {
            "kind": "table",
            "rows": table.row_count,
            "controls": ", ".join(control_columns),
            "other columns": ", ".join(other_columns),
        }
    run_metadata = table.run_metadata[0] if len(table.run_metadata) == 1 else {}
    return properties | run_metadata | row_counts


def _count_rows_by_signal(table: Table) -> Counter[str]:
    row_counts: Counter[str] = Counter()
    for row in table.iterate_cells(get_control_columns()):
        if isinstance(row, RowError):
            row_counts["rows that cannot be parsed"] += 1
            continue
        for name, signal in SIGNALS.items():
            row_counts[f"rows with {name}"] += not all(is_blank(row, column) for column in signal.columns)
    return row_counts


def describe_machine() -> Properties:
    """Describe the package versions, the CPU, and whether onnxruntime and torch can use CUDA."""
    torch_cuda_status = _probe_torch_cuda()
    package_versions = {name: version(name) for name in _REPORTED_PACKAGES}
    return package_versions | {
        "onnxruntime": ort.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{count_usable_cores()} usable cores, {'with' if has_vnni() else 'without'} AVX-512 VNNI for int8",
        "cache": get_cache_directory(),
        "CUDA for caption": _probe_onnxruntime_cuda(),
        "CUDA for extract and train": torch_cuda_status,
    }


def _probe_torch_cuda() -> str:
    import torch

    from compro_cli.models.torch_utils import resolve_torch_device

    if torch.cuda.is_available():
        try:
            resolve_torch_device("cuda")
        except ComproError as error:
            return str(error).removeprefix("cuda is ").splitlines()[0]
        return f"works on {torch.cuda.get_device_name()}"
    if torch.version.cuda is None:
        return "not usable: this torch was built without CUDA; pytorch.org has the command that installs one with it"
    return f"not usable: torch has CUDA {torch.version.cuda}, but finds no GPU with a driver for it"


def _probe_onnxruntime_cuda() -> str:
    device = Device("cuda")
    try:
        probe_cuda_device(device)
        return f"works on {device}, with {get_free_cuda_bytes(device) / 2**30:.1f} GiB free"
    except CudaError as error:
        return str(error).removeprefix("CUDA is ")
