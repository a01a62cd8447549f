"""A wrapper of onnxruntime sessions that never falls back to another device."""

import io
import os
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from compro_cli.devices import (
    CPU,
    CudaError,
    Device,
    count_usable_cores,
    has_nvidia_driver,
    has_vnni,
    validate_cuda_device,
)
from compro_cli.errors import ComproError

_CUDA_PROVIDER = "CUDAExecutionProvider"
# SkipLayerNormalization is six times slower on the CPU. The graphs for CUDA have it already.
_DISABLED_OPTIMIZERS = ["SkipLayerNormFusion"]
_LOG_LEVEL_FATAL = 4  # Failures are raised as exceptions, so onnxruntime need not also print them.
_OUT_OF_MEMORY_MESSAGES = ("Failed to allocate", "out of memory", "ALLOC_FAILED", "bad_alloc")
# MatMul runs in cuBLAS, which supports more GPUs than onnxruntime's wheel does. Mul is one of the wheel's own kernels.
_PROBE_GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
probe (float[2, 2] x) => (float[2, 2] y) {
    square = MatMul(x, x)
    y = Mul(square, x)
}
"""


class OutOfMemoryError(ComproError):
    """The batch does not fit in the device's memory."""


class SessionConfig(NamedTuple):
    thread_count: int | None = None
    allows_tf32: bool = False  # CUDA may then round the inputs of fp32 products to 10 bits.
    has_8_bit_weights: bool = False  # Without VNNI, only 7-bit weights cannot saturate the fast int8 kernel.
    is_optimized: bool = True  # False saves the time and memory of transforming the weights, for a few runs.


DEFAULT_SESSION_CONFIG = SessionConfig()


class Session:
    def __init__(self, path: Path, device: Device, config: SessionConfig = DEFAULT_SESSION_CONFIG) -> None:
        self.device = device
        if device != CPU:
            probe_cuda_device(device)
        try:
            self._session = _create_inference_session(path, device, config)
        except CudaError:
            raise
        except Exception as error:  # onnxruntime's exceptions have no narrower common base.
            if device != CPU:
                raise CudaError(f"{path.name} does not load on {device}: {error}") from error
            raise ComproError(f"{path} does not load; export the bundle again. {error}") from error
        self.input_names = [value.name for value in self._session.get_inputs()]
        self.output_names = [value.name for value in self._session.get_outputs()]

    def run_graph(
        self, inputs: Mapping[str, np.ndarray | ort.OrtValue], outputs: Mapping[str, Device | ort.OrtValue]
    ) -> dict[str, ort.OrtValue]:
        """Run the graph and return `outputs` by name, each allocated on its device or written into its OrtValue."""
        binding = self._session.io_binding()
        # The binding does not own these buffers, so they must stay referenced until the run ends.
        input_values = {
            name: value if isinstance(value, ort.OrtValue) else to_ort_value(np.ascontiguousarray(value), CPU)
            for name, value in inputs.items()
        }
        try:
            for name, value in input_values.items():
                binding.bind_ortvalue_input(name, value)
            for name, destination in outputs.items():
                if isinstance(destination, Device):
                    binding.bind_output(name, destination.type, destination.index)
                else:
                    binding.bind_ortvalue_output(name, destination)
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        except Exception as error:
            if any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
                raise OutOfMemoryError(f"{self.device} is out of memory") from error
            raise
        # The outputs reference the binding, which would otherwise keep a replaced KV cache allocated.
        binding.clear_binding_inputs()
        return dict(zip(outputs, binding.get_outputs(), strict=True))


def to_ort_value(array: np.ndarray, device: Device) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_numpy(array, device.type, device.index)


def slice_rows(value: ort.OrtValue, rows: slice) -> ort.OrtValue:
    """Return a view of `rows` of `value`. On CUDA, `rows` must cover the whole first axis."""
    return value if rows.stop - rows.start == value.shape()[0] else to_ort_value(value.numpy()[rows], CPU)


@cache
def probe_cuda_device(device: Device) -> None:
    """Raise CudaError unless onnxruntime computes correctly on `device`.

    A session loads even on a GPU for which onnxruntime has no kernels, so only a run detects that.
    """
    if not has_nvidia_driver():
        raise CudaError("CUDA is not usable: this machine has no NVIDIA driver")
    if _CUDA_PROVIDER not in ort.get_available_providers():
        raise CudaError("CUDA is not usable: uninstall onnxruntime, then reinstall onnxruntime-gpu, which it overwrote")
    validate_cuda_device(device, int(ort.cuda_version.partition(".")[0]))
    import onnx.parser  # Slow to import.

    graph = onnx.parser.parse_model(_PROBE_GRAPH).SerializeToString()
    matrix = np.array([[1, 2], [3, 4]], np.float32)
    try:
        (output,) = _create_inference_session(graph, device, SessionConfig(thread_count=1)).run(None, {"x": matrix})
    except CudaError:
        raise
    except Exception as error:
        raise CudaError(
            f"{device} is not usable: onnxruntime {ort.__version__} cannot run a kernel on it; use --device cpu, or "
            f"install an onnxruntime-gpu build that supports this GPU. {' '.join(str(error).split())}"
        ) from error
    if not np.allclose(output, (matrix @ matrix) * matrix):
        raise CudaError(f"{device} is not usable: a test computation returned incorrect values; use --device cpu")


def _create_inference_session(graph: Path | bytes, device: Device, config: SessionConfig) -> ort.InferenceSession:
    ort.set_default_logger_severity(_LOG_LEVEL_FATAL)
    options = _build_session_options(config)
    cuda_provider = (_CUDA_PROVIDER, {"device_id": device.index, "use_tf32": int(config.allows_tf32)})
    providers = ["CPUExecutionProvider" if device == CPU else cuda_provider]
    # onnxruntime prints diagnostics to standard output, which may be carrying the job's output.
    with redirect_stdout(io.StringIO()) as diagnostics:
        if device != CPU:
            ort.preload_dlls()  # Finds the CUDA libraries that are installed with torch.
        session = ort.InferenceSession(
            graph, options, providers, enable_fallback=False, disabled_optimizers=_DISABLED_OPTIMIZERS
        )
    if device != CPU and _CUDA_PROVIDER not in session.get_providers():
        raise CudaError(
            f"onnxruntime cannot start {device}; `pip install 'onnxruntime-gpu[cuda,cudnn]'` installs the "
            f"libraries that it needs. {' '.join(diagnostics.getvalue().split())}"
        )
    return session


def _build_session_options(config: SessionConfig) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_LEVEL_FATAL
    # onnxruntime's default, 0, is one thread per physical core, whatever the affinity mask and the CPU quota.
    default_thread_count = 0 if count_usable_cores() == os.cpu_count() else count_usable_cores()
    options.intra_op_num_threads = config.thread_count or default_thread_count
    options.enable_mem_pattern = False  # Shapes change at every step.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads would slow other sessions.
    if config.has_8_bit_weights and not has_vnni():
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not config.is_optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    return options
