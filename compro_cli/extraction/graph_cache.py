"""Loads the extraction models on onnxruntime. Each is exported into the user's cache on first use."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from onnxruntime import OrtValue
from tokenizers import Tokenizer

from compro_cli.assets import DETECTOR_RANGES
from compro_cli.devices import CPU, CudaError, Device, has_amx, has_nvidia_driver, parse_device
from compro_cli.engine.session import Session, SessionConfig, probe_cuda_device
from compro_cli.extraction.config import DETECTOR, ENCODER, LOCATOR, GraphFile
from compro_cli.formats.manifests import Precision
from compro_cli.progress import log
from compro_cli.storage.cache_directory import get_cache_directory, hash_package_sources
from compro_cli.storage.files import hash_file_contents
from compro_cli.storage.locks import acquire_lock
from compro_cli.storage.staging import open_staging_directory

_CACHE_SUBDIRECTORY = "vision"


class VisionModel(StrEnum):
    DETR = "detr"
    SIGLIP_IMAGE = "siglip-image"
    SIGLIP_TEXT = "siglip-text"
    OWLVIT = "owlvit"


_REVISION_BY_MODEL = {
    VisionModel.DETR: DETECTOR.revision,
    VisionModel.SIGLIP_IMAGE: ENCODER.revision,
    VisionModel.SIGLIP_TEXT: ENCODER.revision,
    VisionModel.OWLVIT: LOCATOR.revision,
}


@dataclass(frozen=True, slots=True)
class ExportedModel:
    directory: Path
    device: Device

    @classmethod
    def load(cls, model: VisionModel, device_name: str, precision: Precision | None = None) -> Self:
        """Export `model` unless it is cached. The default `precision` is int8 on the CPU and fp16 on CUDA."""
        device = resolve_device(device_name)
        precision = precision or (Precision.INT8 if device == CPU else Precision.FP16)
        directory = get_graph_directory(model, precision)
        if not directory.exists():
            with acquire_lock(directory.with_suffix(".lock"), directory):
                # Another process may have exported it while this one waited for the lock.
                if not directory.exists():
                    _export_model(model, precision, directory)
        return cls(directory, device)

    def create_session(self, graph_file: GraphFile, thread_count: int | None) -> Session:
        return Session(self.directory / graph_file, self.device, SessionConfig(thread_count))

    def load_tokenizer(self, token_count: int, pad_token_id: int = 0) -> Tokenizer:
        """Return the model's tokenizer, which truncates or pads every text to `token_count` tokens."""
        tokenizer = Tokenizer.from_file(str(self.directory / GraphFile.TOKENIZER))
        tokenizer.enable_truncation(token_count)
        tokenizer.enable_padding(length=token_count, pad_id=pad_token_id)
        return tokenizer


def compute_outputs(session: Session, inputs: Mapping[str, np.ndarray | OrtValue]) -> dict[str, np.ndarray]:
    """Run `session`, and return all its outputs in host memory."""
    outputs = session.run_graph(inputs, dict.fromkeys(session.output_names, CPU))
    return {name: value.numpy() for name, value in outputs.items()}


@cache
def resolve_device(name: str) -> Device:
    """Return the device that `name` selects: auto, cpu, cuda or cuda:N. Only auto falls back to the CPU."""
    requested_device = parse_device(name)
    if requested_device == CPU or (requested_device is None and not has_nvidia_driver()):
        return CPU
    device = requested_device or Device("cuda")
    try:
        probe_cuda_device(device)
    except CudaError as error:
        if requested_device:
            raise
        log.warning("using the CPU. %s", error)
        return CPU
    return device


def get_graph_directory(model: VisionModel, precision: Precision) -> Path:
    variant = f"{precision}-amx" if precision is Precision.INT8 and has_amx() else precision
    cache_key = f"{model}-{variant}-{_REVISION_BY_MODEL[model][:8]}-{_hash_exporter()}"
    return get_cache_directory() / _CACHE_SUBDIRECTORY / cache_key


def list_graph_directories() -> list[Path]:
    """Return every cache directory that this version can use. They need not exist."""
    return [get_graph_directory(model, precision) for model in VisionModel for precision in Precision]


@cache
def _hash_exporter() -> str:
    source_hash = hash_package_sources("compro_cli.extraction.graphs", "compro_cli.onnx_graphs")
    return source_hash + hash_file_contents([Path(__file__).with_name("config.py"), DETECTOR_RANGES])[:4]


def _export_model(model: VisionModel, precision: Precision, directory: Path) -> None:
    log.info("exporting to %s", directory)
    # These modules import transformers and onnxscript, which a run with cached graphs must not load.
    from compro_cli.extraction.graphs import detr, owlvit, siglip

    exporters = {
        VisionModel.DETR: detr.export_detr,
        VisionModel.SIGLIP_IMAGE: siglip.export_siglip_image,
        VisionModel.SIGLIP_TEXT: siglip.export_siglip_text,
        VisionModel.OWLVIT: owlvit.export_owlvit,
    }
    with open_staging_directory(directory) as staging:
        staging.output_path.mkdir()
        exporters[model](staging.output_path, precision)
