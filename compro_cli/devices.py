"""Device names and hardware queries."""

import ctypes
import re
import sys
from dataclasses import dataclass
from typing import Literal

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from compro_cli.environment import count_affinity_cores, read_cpu_quota
from compro_cli.errors import ComproError, OptionError

_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class CudaError(ComproError):
    """CUDA is not usable on this machine."""


@dataclass(frozen=True, slots=True)
class Device:
    type: Literal["cpu", "cuda"]
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"cuda:{self.index}"


CPU = Device("cpu")


def parse_device(name: str) -> Device | None:
    """Return the device that `name` selects, or None for "auto". Raise OptionError for any other name."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name))
    if not match:
        raise OptionError(f"device is {name!r}; expected auto, cpu, cuda or cuda:N")
    if name == "auto":
        return None
    return CPU if name == "cpu" else Device("cuda", int(match[1] or 0))


def count_usable_cores() -> int:
    """Return the number of cores that the affinity mask and the container's CPU quota allow this process."""
    return read_cpu_quota() or count_affinity_cores()


def get_default_worker_count(uses_cuda: bool, row_count: int, min_rows_per_worker: int, max_worker_count: int) -> int:
    """Return one worker per spare core on CUDA, and none on the CPU, where the model needs every core.

    A worker with fewer than `min_rows_per_worker` rows would not amortize its start-up.
    """
    if not uses_cuda:
        return 0
    return min(count_usable_cores() - 1, max_worker_count, row_count // min_rows_per_worker)


def has_vnni() -> bool:
    """Return whether the CPU has AVX-512 VNNI, whose int8 dot products do not saturate."""
    return bool(__cpu_features__.get("AVX512VNNI"))


def has_amx() -> bool:
    """Return whether the CPU has the matrix extensions that Intel introduced with Sapphire Rapids."""
    return bool(__cpu_features__.get("AVX512_SPR"))


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return False
    return True


def validate_cuda_device(device: Device, cuda_major_version: int) -> None:
    """Raise CudaError unless the installed driver finds `device` and supports `cuda_major_version`."""
    from cuda.bindings import driver

    driver.cuInit(0)
    status, device_count = driver.cuDeviceGetCount()
    if status or device.index >= device_count:
        raise CudaError(
            f"{device} is not usable: the driver finds {device_count or 0} GPUs; check CUDA_VISIBLE_DEVICES"
        )
    _, version = driver.cuDriverGetVersion()
    if version // 1000 < cuda_major_version:
        raise CudaError(
            f"CUDA is not usable: the driver supports CUDA {version // 1000}, and onnxruntime was built for CUDA "
            f"{cuda_major_version}; update the driver, or install an onnxruntime-gpu build for CUDA {version // 1000}"
        )


def get_free_cuda_bytes(device: Device) -> int:
    """Return the free memory of `device`, queried in the primary context, which onnxruntime also uses."""
    from cuda.bindings import driver

    _, handle = driver.cuDeviceGet(device.index)
    _, context = driver.cuDevicePrimaryCtxRetain(handle)
    driver.cuCtxPushCurrent(context)
    status, free_bytes, _ = driver.cuMemGetInfo()
    driver.cuCtxPopCurrent()
    if status:
        raise CudaError(f"{device} is not usable: its memory query failed with {status.name}")
    return free_bytes
