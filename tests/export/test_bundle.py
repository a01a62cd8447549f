import shutil
from dataclasses import replace

import pytest
from compro_cli.export.verification import compute_reference_outputs, verify_graphs

from compro_cli.assets import STARTERS
from compro_cli.devices import CPU
from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig
from compro_cli.errors import ComproError
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import CheckpointManifest, ModelSize, Precision
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import load_gpt2
from tests.cli import run_cli


def test_verify_graphs_rejects_different_weights(one_layer_bundle, one_layer_gpt2):
    checkpoint = Checkpoint.load(STARTERS / "base")
    next(checkpoint.network.parameters()).data += 0.1
    expected = compute_reference_outputs(checkpoint, load_gpt2(ModelSize.BASE), (0, 2))
    with pytest.raises(ComproError, match="prompt network in fp32 differs from torch"):
        verify_graphs(Bundle.load(one_layer_bundle), Precision.FP32, expected)


def test_export_prints_cached_bundle_directory(one_layer_bundle, one_layer_gpt2):
    assert run_cli("export", "--size", "base", "--precision", "fp32").stdout.strip() == str(one_layer_bundle)


def test_export_rejects_size_that_differs_from_checkpoint():
    assert "large" in run_cli("export", "--size", "large", "--checkpoint", STARTERS / "base", status=1).stderr


def test_export_preserves_unrelated_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    assert "new or empty directory" in run_cli("export", "-o", tmp_path, "--overwrite", status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_export_rejects_corrupt_checkpoint(tmp_path):
    directory = shutil.copytree(STARTERS / "base", tmp_path / "checkpoint")
    (directory / CheckpointManifest.WEIGHTS_FILE).write_bytes(b"truncated")
    stderr = run_cli("export", "--checkpoint", directory, "-o", tmp_path / "bundle", status=1).stderr
    assert f"error: {directory / CheckpointManifest.WEIGHTS_FILE} is" in stderr


def test_bundle_without_precision_names_the_remedy(one_layer_bundle):
    bundle = Bundle.load(one_layer_bundle)
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"precisions": (Precision.FP32,)}))
    with pytest.raises(ComproError, match=r"has no int8 graphs, only fp32.*--precision int8"):
        load_engine(bundle, EngineConfig(CPU, Precision.INT8))
