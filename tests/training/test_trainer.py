from itertools import count

import pytest
import torch

from compro_cli.models.checkpoint import Checkpoint
from compro_cli.training import trainer
from compro_cli.training.losses import SupervisedMethod
from tests.training.runs import SMALL_MODEL, assert_checkpoints_identical, run_train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_layer_gpt2")]

SETTINGS = SMALL_MODEL | {"epochs": 2, "batch_size": 2, "bucket": 2}


def patch_training_step(monkeypatch, step_index, transform_output):
    """Pass the output of the training step at `step_index` through `transform_output`."""
    original_step = SupervisedMethod.training_step
    step_counter = count()

    def run_patched_step(*arguments):
        output = original_step(*arguments)
        return transform_output(output) if next(step_counter) == step_index else output

    monkeypatch.setattr(SupervisedMethod, "training_step", run_patched_step)


def raise_keyboard_interrupt(output):
    raise KeyboardInterrupt


def test_resumed_run_equals_uninterrupted_run(tmp_path, monkeypatch):
    run_train(tmp_path / "uninterrupted", **SETTINGS)
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    patch_training_step(monkeypatch, 4, raise_keyboard_interrupt)
    run_train(tmp_path / "resumed", status=130, **SETTINGS)
    assert not (tmp_path / "resumed").exists()

    result = run_train(tmp_path / "resumed", status=1, dropout=0.3, **SETTINGS)
    assert "dropout (was 0.05, now 0.3)" in result.stderr

    result = run_train(tmp_path / "resumed", "--workers", 1, **SETTINGS)
    assert "resuming at step 4 of 6" in result.stderr
    assert_checkpoints_identical(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "uninterrupted"]


def test_step_with_non_finite_gradient_is_skipped(tmp_path, monkeypatch):
    patch_training_step(monkeypatch, 0, lambda output: output._replace(loss=output.loss * torch.nan))
    result = run_train(tmp_path / "model", **SETTINGS)
    assert "skipped 1 steps" in result.stderr
    assert all(parameter.isfinite().all() for parameter in Checkpoint.load(tmp_path / "model").network.parameters())


def test_checkpoint_has_weights_of_best_epoch(tmp_path, monkeypatch):
    settings = SMALL_MODEL | {"schedule": "constant"}
    run_train(tmp_path / "one-epoch", epochs=1, **settings)
    validation_losses = iter([1.0, 2.0])
    monkeypatch.setattr(SupervisedMethod, "validation_step", lambda *_: torch.tensor([next(validation_losses)]))
    run_train(tmp_path / "two-epochs", epochs=2, **settings)
    checkpoint = Checkpoint.load(tmp_path / "two-epochs")
    expected_weights = Checkpoint.load(tmp_path / "one-epoch").network.state_dict()
    assert checkpoint.manifest.validation_losses == [1.0, 2.0]
    torch.testing.assert_close(checkpoint.network.state_dict(), expected_weights, atol=0, rtol=0)
