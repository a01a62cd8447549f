from copy import deepcopy

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2Model

from compro_cli.formats.manifests import ModelSize
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import load_gpt2, load_tokenizer
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.training.config import replace_fields
from compro_cli.training.transfer import fit_similarity_transform, transfer_weights_
from tests.training.runs import run_train, train_checkpoint


def assert_weights_equal(actual_module, expected_module):
    torch.testing.assert_close(actual_module.state_dict(), expected_module.state_dict(), atol=0, rtol=0)


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def test_fit_similarity_transform_recovers_rotation_scale_and_offset():
    torch.manual_seed(0)
    source_points = torch.randn(200, 6)
    rotation = torch.linalg.qr(torch.randn(9, 6)).Q
    matrix, offset = fit_similarity_transform(source_points, 0.5 * source_points @ rotation.T + 3)
    torch.testing.assert_close((matrix, offset), (0.5 * rotation, torch.full((9,), 3.0)), atol=1e-4, rtol=0)


def test_transfer_weights_keeps_new_head_and_omits_removed_head(starter_checkpoint):
    config = starter_checkpoint.manifest.config
    source_network = PromptNetwork(replace_fields(config, has_gate=False))
    source_manifest = replace_fields(starter_checkpoint.manifest, config=source_network.config)
    network = PromptNetwork(replace_fields(config, has_sorter=False))
    initial_gate = deepcopy(network.gate)

    transfer_weights_(network, Checkpoint(source_manifest, source_network, starter_checkpoint.vocabulary))

    assert_weights_equal(network.blocks, source_network.blocks)
    assert_weights_equal(network.gate, initial_gate)
    assert network.sorter is None
    assert source_network.gate is None


def test_transfer_weights_raises_on_missing_weight(starter_checkpoint):
    network = PromptNetwork(replace_fields(starter_checkpoint.manifest.config, layer_count=4))
    with pytest.raises(RuntimeError, match="Missing key"):
        transfer_weights_(network, starter_checkpoint)


@pytest.mark.slow
def test_init_with_another_size_maps_prompts_to_new_embeddings(
    tmp_path, monkeypatch, starter_checkpoint, one_layer_gpt2
):
    # The medium model is a stub whose embeddings are a known similarity transform of the base model's.
    torch.manual_seed(0)
    matrix = 0.5 * torch.linalg.qr(torch.randn(ModelSize.MEDIUM.hidden_size, ModelSize.BASE.hidden_size)).Q
    offset = 0.1
    vocabulary = starter_checkpoint.vocabulary
    base_gpt2 = load_gpt2(ModelSize.BASE)
    medium_gpt2 = GPT2Model(GPT2Config(n_embd=ModelSize.MEDIUM.hidden_size, n_head=16, n_layer=1)).eval()
    medium_gpt2.wte.weight.data[vocabulary] = base_gpt2.wte.weight[vocabulary] @ matrix.T + offset
    models = {ModelSize.BASE.repository: base_gpt2, ModelSize.MEDIUM.repository: medium_gpt2}
    tokenizer = load_tokenizer(ModelSize.BASE)
    monkeypatch.setattr("compro_cli.models.gpt2.download_model", lambda repository, *_: repository)
    monkeypatch.setattr(GPT2Model, "from_pretrained", lambda repository, **_: models[repository])
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda repository: tokenizer)

    # The learning rates are too low to change the transferred weights.
    settings = {"epochs": 1, "learning_rate": 1e-12, "head_learning_rate": 1e-12, "storage": "float32"}
    manifest = train_checkpoint(tmp_path / "model", "--init", "base", "--size", "medium", **settings)

    assert manifest.config == replace_fields(starter_checkpoint.manifest.config, size=ModelSize.MEDIUM)
    source_network = starter_checkpoint.network
    network = Checkpoint.load(tmp_path / "model").network
    torch.testing.assert_close(network.blocks.state_dict(), source_network.blocks.state_dict())
    torch.testing.assert_close(network.sorter.state_dict(), source_network.sorter.state_dict())
    hidden_states = torch.randn(10, manifest.config.hidden_size)
    source_prompts = source_network.output_projection(hidden_states)
    expected_prompts = source_prompts @ matrix.T + offset
    assert compute_relative_error(network.output_projection(hidden_states), expected_prompts) < 0.01
    # The gate's keys are preserved up to the constant that `offset` adds.
    actual_keys = network.gate.compute_keys(source_prompts @ matrix.T)
    assert compute_relative_error(actual_keys, source_network.gate.compute_keys(source_prompts)) < 0.01


@pytest.mark.slow
def test_full_blend_restores_initial_weights_except_sorter(tmp_path, starter_checkpoint, one_layer_gpt2):
    run_train(tmp_path / "model", "--init", "base", epochs=1, blend=1, sorter_epochs=1)
    changed_names = {
        name
        for name, parameter in Checkpoint.load(tmp_path / "model").network.named_parameters()
        if not parameter.equal(starter_checkpoint.network.get_parameter(name))
    }
    assert "sorter.position_head.0.weight" in changed_names
    assert all(name.startswith("sorter.") for name in changed_names)
