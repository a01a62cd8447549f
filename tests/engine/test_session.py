"""The CUDA probe, with a mocked driver, and with onnxruntime's CPU provider in place of its CUDA provider."""

import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

from compro_cli.devices import CPU, CudaError, Device
from compro_cli.engine import engine, session
from compro_cli.engine.params import EngineConfig
from compro_cli.formats.bundle import Bundle

CUDA = Device("cuda")


class MockCudaSession(ort.InferenceSession):
    def __init__(self, graph, options, providers, **settings):
        super().__init__(graph, options, ["CPUExecutionProvider"], **settings)

    def get_providers(self):
        return ["CUDAExecutionProvider"]


@pytest.fixture(autouse=True)
def mock_cuda_12_driver(monkeypatch):
    driver = SimpleNamespace(cuInit=int, cuDeviceGetCount=lambda: (0, 1), cuDriverGetVersion=lambda: (0, 12040))
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
    for module in (engine, session):
        monkeypatch.setattr(module, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(ort, "cuda_version", "12.8")
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", MockCudaSession)
    session.probe_cuda_device.cache_clear()
    yield
    session.probe_cuda_device.cache_clear()


def test_probe_requires_driver_for_onnxruntime_cuda_version(monkeypatch):
    session.probe_cuda_device(CUDA)
    session.probe_cuda_device.cache_clear()
    monkeypatch.setattr(ort, "cuda_version", "13.0")
    with pytest.raises(CudaError, match="supports CUDA 12, and onnxruntime was built for CUDA 13"):
        session.probe_cuda_device(CUDA)


def test_probe_rejects_incorrect_output(monkeypatch):
    monkeypatch.setattr(MockCudaSession, "run", lambda *_: [np.zeros((2, 2))])
    with pytest.raises(CudaError, match="incorrect values"):
        session.probe_cuda_device(CUDA)


def test_only_auto_device_falls_back_if_gpu_has_no_kernels(monkeypatch, one_layer_bundle, caplog):
    def raise_kernel_error(*_):
        raise RuntimeError("CUDA error cudaErrorNoKernelImageForDevice")

    monkeypatch.setattr(MockCudaSession, "run", raise_kernel_error)
    bundle = Bundle.load(one_layer_bundle)
    assert engine.load_engine(bundle, EngineConfig()).device == CPU
    assert "using the CPU" in caplog.text
    with pytest.raises(CudaError, match=r"use --device cpu.*NoKernelImageForDevice"):
        engine.load_engine(bundle, EngineConfig(CUDA))
