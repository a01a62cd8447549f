"""Selection of torch's device and dtype, and transfers to the device."""

import numpy as np
import torch

from compro_cli.devices import CPU, parse_device
from compro_cli.errors import ComproError
from compro_cli.progress import log


def resolve_torch_device(name: str) -> torch.device:
    """Return the torch device that `name` selects: auto, cpu, cuda or cuda:N. Only auto falls back to the CPU."""
    requested_device = parse_device(name)
    if requested_device == CPU or (requested_device is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device(str(requested_device or "cuda:0"))
    if device.index >= torch.cuda.device_count():
        raise ComproError(
            f"{name} is not usable: torch finds {torch.cuda.device_count()} CUDA devices; try --device cpu"
        )
    try:
        # torch lists a GPU even if it has no kernels for it.
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        if requested_device:
            raise ComproError(f"{name} is not usable: {error}; try --device cpu") from error
        log.warning("using the CPU. torch cannot run on %s: %s", device, error)
        return torch.device("cpu")
    return device


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`, without synchronizing with the device."""
    tensor = torch.from_numpy(array)
    # A copy from pageable memory may wait for the device's queued work.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def seed_dropout(seed: int, device: torch.device) -> None:
    """Seed the default generator of `device`. `torch.manual_seed` would format a stack trace per unused backend."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, or else float32, which is faster than emulated bfloat16."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32


def is_int8_faster(device: torch.device) -> bool:
    """Return whether int8 matrix products are faster on `device` than those in `get_fastest_dtype(device)`."""
    if device.type != "cpu":
        return False
    capabilities = torch.cpu.get_capabilities()
    # int8 has not been benchmarked against AMX.
    return bool(capabilities.get("avx2") and not capabilities.get("amx_bf16"))
