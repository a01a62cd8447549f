import numpy as np
import pytest
import torch

from compro_cli.models.gpt2 import EOS_TOKEN_ID
from compro_cli.training.config import replace_fields
from compro_cli.training.distillation import DistillationMethod, Teacher
from compro_cli.training.losses import CaptionLoss
from tests.training.runs import NO_REGULARIZATION, SMALL_MODEL, run_train, train_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_layer_gpt2")]


def test_distillation_gradient_is_zero_when_student_equals_teacher(
    batch, starter_checkpoint, reinforce_config, engine, float32_gpt2, word_tokenizer, features, batch_builder
):
    network = starter_checkpoint.network
    teacher = Teacher(starter_checkpoint, engine, float32_gpt2, features, starter_checkpoint.vocabulary, word_tokenizer)
    caption_loss = CaptionLoss(network, starter_checkpoint.vocabulary, float32_gpt2, features)

    def compute_gradient_norm(soft_target_weight):
        config = replace_fields(reinforce_config.training, soft_target_weight=soft_target_weight)
        method = DistillationMethod(caption_loss, config, teacher, batch_builder)
        loss = method.training_step(batch, np.random.default_rng(0)).reported_losses.mean()
        return torch.autograd.grad(loss, network.norm.weight)[0].norm()

    assert compute_gradient_norm(soft_target_weight=1) < compute_gradient_norm(soft_target_weight=0) / 100


def test_teacher_masks_tokens_outside_its_vocabulary(
    batch, starter_checkpoint, engine, float32_gpt2, word_tokenizer, features
):
    teacher = Teacher(
        starter_checkpoint, engine, float32_gpt2, features, torch.arange(EOS_TOKEN_ID + 1), word_tokenizer
    )
    examples, logits = teacher.generate_targets(batch)
    words = [word for example in examples for word in example.caption.split()]
    assert len(logits) == sum(len(word_tokenizer.encode_words(word)) for word in words) + len(examples)
    assert logits.isfinite().all(dim=0).nonzero()[:, 0].equal(starter_checkpoint.vocabulary)


def test_distillation_targets_are_generated_captions_not_references(
    batch, starter_checkpoint, engine, float32_gpt2, word_tokenizer, features
):
    teacher = Teacher(starter_checkpoint, engine, float32_gpt2, features, starter_checkpoint.vocabulary, word_tokenizer)
    examples, _ = teacher.generate_targets(batch)
    assert {example.caption for example in examples}.isdisjoint(example.caption for example in batch.examples)


def test_distillation_trains_student_with_longer_prompts_than_teacher(tmp_path, starter_checkpoint):
    run_train(tmp_path / "init", epochs=0, content_prompt=5, gate=False, **SMALL_MODEL)
    options = ["--init", tmp_path / "init", "--imitate", "--teacher", "base"]
    settings = {"epochs": 3, "learning_rate": 4e-3, "soft_share": 0, **NO_REGULARIZATION}
    manifest = train_checkpoint(tmp_path / "student", *options, **settings)
    assert manifest.validation_losses[0] > 4  # The student's own captions would have a low loss.
    assert manifest.validation_losses[-1] < 0.9 * manifest.validation_losses[0]
    assert manifest.training_history["teacher"] == starter_checkpoint.manifest.training_history
