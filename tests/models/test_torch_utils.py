import pytest
import torch

from compro_cli.errors import ComproError, OptionError
from compro_cli.models.torch_utils import resolve_torch_device


@pytest.mark.parametrize("name", ["gpu", "CUDA", "cuda:x", "meta"])
def test_resolve_torch_device_rejects_invalid_name(name):
    with pytest.raises(OptionError, match=name):
        resolve_torch_device(name)


def test_resolve_torch_device_checks_cuda_device_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert resolve_torch_device("cpu") == torch.device("cpu")
    assert resolve_torch_device("cuda") == torch.device("cuda:0")
    with pytest.raises(ComproError, match="cuda:1 is not usable"):
        resolve_torch_device("cuda:1")
