import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file

from compro_cli.bundle_cache import resolve_checkpoint
from compro_cli.errors import ComproError
from compro_cli.formats.manifests import CheckpointManifest
from compro_cli.models.checkpoint import Checkpoint

STARTER_DIRECTORY = resolve_checkpoint("base")


def test_checkpoint_save_reproduces_stored_tensors(starter_checkpoint, tmp_path):
    starter_checkpoint.save(tmp_path, torch.float16)
    expected = load_file(STARTER_DIRECTORY / CheckpointManifest.WEIGHTS_FILE)
    torch.testing.assert_close(load_file(tmp_path / CheckpointManifest.WEIGHTS_FILE), expected, atol=0, rtol=0)


@pytest.mark.parametrize("parent_name", ["", "gate", "blocks.0"])
def test_checkpoint_save_rejects_attribute_without_stored_key(starter_checkpoint, tmp_path, parent_name):
    checkpoint = deepcopy(starter_checkpoint)
    checkpoint.network.get_submodule(parent_name).new_layer = torch.nn.Linear(1, 1)
    with pytest.raises(KeyError, match="new_layer"):
        checkpoint.save(tmp_path, torch.float16)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("replacement_key", [None, "query_embeddings.weight"])
def test_checkpoint_load_rejects_missing_or_unknown_key(tmp_path, replacement_key):
    shutil.copy(STARTER_DIRECTORY / CheckpointManifest.FILE, tmp_path)
    tensors = load_file(STARTER_DIRECTORY / CheckpointManifest.WEIGHTS_FILE)
    removed_tensor = tensors.pop("variables.weight")
    if replacement_key:
        tensors[replacement_key] = removed_tensor
    save_file(tensors, tmp_path / CheckpointManifest.WEIGHTS_FILE)
    with pytest.raises(ComproError, match="is damaged"):
        Checkpoint.load(tmp_path)
