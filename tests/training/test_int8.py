import pytest
import torch

from compro_cli.formats.manifests import ModelSize
from compro_cli.models.torch_utils import is_int8_faster
from compro_cli.training.frozen_gpt2 import prepare_frozen_gpt2
from compro_cli.training.int8 import probe_int8_support
from compro_cli.training.losses import CaptionLoss
from tests.training.runs import SMALL_MODEL, run_train

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(not is_int8_faster(CPU), reason="requires a CPU with AVX2 and without AMX")


@pytest.fixture(autouse=True)
def empty_probe_cache():
    probe_int8_support.cache_clear()
    yield
    probe_int8_support.cache_clear()


def compute_loss_and_gradient(batch, features, checkpoint, use_int8):
    gpt2 = prepare_frozen_gpt2(ModelSize.BASE, CPU, use_int8)
    caption_loss = CaptionLoss(checkpoint.network, checkpoint.vocabulary, gpt2, features)
    prompt_embeds = caption_loss.encode_prompts(batch.inputs)
    loss = caption_loss.compute_losses(prompt_embeds, batch.targets).token_losses.mean()
    return loss.item(), torch.autograd.grad(loss, prompt_embeds)[0]


@pytest.mark.slow
def test_int8_loss_and_gradient_approximate_floating_point(batch, features, starter_checkpoint):
    expected_loss, expected_gradient = compute_loss_and_gradient(batch, features, starter_checkpoint, use_int8=False)
    actual_loss, actual_gradient = compute_loss_and_gradient(batch, features, starter_checkpoint, use_int8=True)
    assert actual_loss == pytest.approx(expected_loss, rel=0.03)
    # The relative error is 0.31 with the 7-bit weights of a CPU without VNNI.
    assert 0 < (actual_gradient - expected_gradient).norm() < 0.35 * expected_gradient.norm()


def raise_schema_error(*arguments):
    raise RuntimeError("the schema of the operator has changed")


def return_zeros(inputs, *arguments):
    return torch.zeros(inputs.shape)


@pytest.mark.parametrize("broken_operator", [raise_schema_error, return_zeros])
def test_probe_int8_support_detects_broken_operator(monkeypatch, broken_operator):
    monkeypatch.setattr(torch.ops.onednn, "qlinear_pointwise", broken_operator)
    assert not probe_int8_support(torch.float32)


@pytest.mark.slow
def test_training_falls_back_to_floating_point_with_warning(tmp_path, monkeypatch, one_layer_gpt2):
    monkeypatch.setattr(torch.ops.onednn, "qlinear_pointwise", raise_schema_error)
    result = run_train(tmp_path / "model", epochs=1, int8=True, **SMALL_MODEL)
    assert result.stderr.count("training in floating point") == 1
