from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from compro_cli.models.gpt2 import EOS_TOKEN_ID
from compro_cli.parallel import WorkerPool
from compro_cli.signals.request import Controls, RegionControl
from compro_cli.training.config import replace_fields
from compro_cli.training.losses import CaptionLoss
from compro_cli.training.optimizer import ScheduledOptimizer
from compro_cli.training.reinforce import ReinforceMethod
from compro_cli.training.rewards import RewardFunction, SampleGroup
from tests.training.runs import assert_checkpoints_identical, run_train

SAMPLE_CAPTIONS = ["A cat stares", "A cup on a table", "A woman is smiling"]


def compute_log_probability(gpt2, vocabulary, prompt_embeds, token_ids):
    """Return the log-probability of one caption and EOS, from an unpacked forward pass."""
    labels = torch.tensor([vocabulary.tolist().index(token_id) for token_id in (*token_ids, EOS_TOKEN_ID)])
    embeddings = gpt2.wte.weight[vocabulary]
    hidden_states = gpt2(inputs_embeds=torch.cat([prompt_embeds, embeddings[labels[:-1]]])[None]).last_hidden_state
    log_probabilities = (hidden_states[0, -len(labels) :] @ embeddings.T).log_softmax(dim=1)
    return log_probabilities.gather(1, labels[:, None]).sum()


@pytest.mark.slow
def test_reinforce_gradient_matches_policy_gradient_on_fixed_samples(
    batch, starter_checkpoint, reinforce_config, word_tokenizer, float32_gpt2, features, batch_builder
):
    vocabulary = starter_checkpoint.vocabulary
    samples = [
        [token_id for word in words for token_id in word_tokenizer.encode_words(word)]
        for words in map(str.split, SAMPLE_CAPTIONS)
    ]
    stub_engine = SimpleNamespace(
        sample_tokens=lambda requests, *_: [samples] * len(requests),
        vocabulary=SimpleNamespace(decode_tokens=lambda sample: SAMPLE_CAPTIONS[samples.index(sample)]),
    )
    config = replace_fields(reinforce_config.training, sample_count=len(samples), reference_loss_weight=0)
    references = [example.caption for example in batch.examples]
    create_reward_function = partial(RewardFunction, reinforce_config.model, config, references)
    caption_loss = CaptionLoss(starter_checkpoint.network, vocabulary, float32_gpt2, features)
    method = ReinforceMethod(caption_loss, config, batch_builder, stub_engine, WorkerPool(0, create_reward_function))

    output = method.training_step(batch, np.random.default_rng(0))

    groups = [
        SampleGroup(SAMPLE_CAPTIONS, request.controls, reference)
        for request, reference in zip(batch.requests, references, strict=True)
    ]
    rewards = np.array(create_reward_function().compute_rewards(groups))
    expected_loss = 0
    for row_index, prompt_embeds in enumerate(caption_loss.encode_prompts(batch.inputs)):
        prompt_embeds = prompt_embeds[: batch.inputs.prompt_lengths[row_index]]
        for sample_index, sample in enumerate(samples):
            advantage = rewards[row_index, sample_index] - np.delete(rewards[row_index], sample_index).mean()
            expected_loss -= advantage * compute_log_probability(float32_gpt2.model, vocabulary, prompt_embeds, sample)
    expected_loss /= batch.row_count * sum(len(sample) + 1 for sample in samples)
    weight = starter_checkpoint.network.output_projection.weight
    expected_gradient = torch.autograd.grad(expected_loss, weight)[0]
    actual_gradient = torch.autograd.grad(output.loss, weight)[0]
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    np.testing.assert_allclose(output.reported_losses, -rewards.ravel(), rtol=1e-6)
    np.testing.assert_allclose(method.validation_step(batch, np.random.default_rng(0)), -rewards.ravel(), rtol=1e-6)


def test_reward_function_adds_compliance_weight_per_satisfied_control(batch, reinforce_config):
    # The request of "A cat stares" has the shortest length level and the tense "v".
    captions = ["A cat stares", "A cat is staring", "A cat is staring at a very small gray mouse"]
    group = SampleGroup(captions, batch.requests[0].controls, batch.examples[0].caption)
    rewards = []
    for weight in (0, 3):
        config = replace_fields(reinforce_config.training, compliance_reward_weight=weight)
        rewards += RewardFunction(reinforce_config.model, config, captions).compute_rewards([group])
    assert np.subtract(rewards[1], rewards[0]) == pytest.approx([6, 3, 0])


def test_reward_function_adds_compliance_weight_for_names_in_order(reinforce_config):
    controls = Controls(RegionControl([[0], [1]], names=["cat", "mouse"]))
    group = SampleGroup(["A cat and two mice", "A mouse and a cat", "A cat"], controls, "Unrelated")
    config = replace_fields(reinforce_config.training, nw_reward_weight=0)
    assert RewardFunction(reinforce_config.model, config, ["Unrelated"]).compute_rewards([group]) == [[1, 0, 0]]


@pytest.mark.slow
def test_reinforce_step_increases_expected_reward(
    batch, starter_checkpoint, reinforce_config, float32_gpt2, features, batch_builder, engine, monkeypatch
):
    sample_tokens = engine.sample_tokens
    samples_by_row = []

    def record_samples(*arguments):
        samples_by_row.extend(sample_tokens(*arguments))
        return samples_by_row

    monkeypatch.setattr(engine, "sample_tokens", record_samples)
    config = replace_fields(reinforce_config.training, learning_rate=1e-6, reference_loss_weight=0)
    network = deepcopy(starter_checkpoint.network)
    caption_loss = CaptionLoss(network, starter_checkpoint.vocabulary, float32_gpt2, features)
    references = [example.caption for example in batch.examples]
    reward_pool = WorkerPool(0, partial(RewardFunction, reinforce_config.model, config, references))
    method = ReinforceMethod(caption_loss, config, batch_builder, engine, reward_pool)
    output = method.training_step(batch, np.random.default_rng(0))
    rewards = -output.reported_losses.view(batch.row_count, -1)
    targets = batch_builder.build_targets(batch.inputs, batch.examples, samples_by_row)

    @torch.no_grad()
    def compute_log_probabilities():
        losses = caption_loss.compute_losses(caption_loss.encode_prompts(batch.inputs), targets).sample_losses
        return -torch.bincount(torch.from_numpy(targets.sample_targets[2]), losses).view_as(rewards)

    initial_log_probabilities = compute_log_probabilities()
    ScheduledOptimizer(network, config, total_step_count=1).minimize_loss(output.loss, step=0)

    # Importance weights estimate the new policy's reward from the same samples, so there is no sampling noise.
    weights = (compute_log_probabilities() - initial_log_probabilities).softmax(dim=1)
    assert (weights * rewards).sum(dim=1).mean() > rewards.mean() + 1e-3


@pytest.mark.slow
def test_reinforce_weights_do_not_depend_on_worker_count(tmp_path, one_layer_gpt2):
    for worker_count in (0, 1):
        run_train(tmp_path / f"workers-{worker_count}", "--init", "base", "--reinforce", "--workers", worker_count)
    assert_checkpoints_identical(tmp_path / "workers-1", tmp_path / "workers-0")
