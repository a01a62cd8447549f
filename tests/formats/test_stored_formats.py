"""The files that each release wrote must open, and those of a newer format must be rejected."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
import torch
from compro_cli.export.verification import build_example_inputs
from safetensors import safe_open

from compro_cli.api import Model, Search
from compro_cli.devices import CPU
from compro_cli.engine.model_runner import ModelRunner
from compro_cli.errors import ComproError
from compro_cli.features.store import FeatureStore
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import BundleManifest, CheckpointManifest, Precision
from compro_cli.jobs.score import ScoreJob, run_score_job
from compro_cli.models.checkpoint import Checkpoint
from tests.formats.make import write_formats

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "int8": 2e-2}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.name)
def release_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory)
    return directory


def test_features_load(release_directory):
    with FeatureStore(release_directory / "feats.h5") as features:
        image = features.read_image("park")
    assert (image.features.shape, image.size.tolist(), image.labels) == ((3, 8), [40, 30], ["image", "kite", "dog"])


def test_checkpoint_prompts_match_bundle(release_directory):
    checkpoint = Checkpoint.load(release_directory / "checkpoint")
    inputs = build_example_inputs(checkpoint, (2, 0))
    bundle = Bundle.load(release_directory / "bundle")
    token_embeddings = torch.from_numpy(np.load(bundle.token_embeddings_path)) if bundle.has_full_tokenizer else None
    with torch.no_grad():
        expected = checkpoint.network(*map(torch.from_numpy, inputs), token_embeddings)
    runner = ModelRunner(bundle, CPU, Precision.FP32, np.zeros((1, 1), np.float32))
    features, inputs = inputs.split_features()
    np.testing.assert_allclose(
        runner.encode_prompts(inputs, runner.load_features(features)).numpy(), expected, atol=1e-4
    )


def test_bundle_reproduces_every_stored_column(release_directory):
    controls = pyarrow.json.read_json(release_directory / "controls.jsonl")
    output_paths = sorted(release_directory.glob("out*.parquet"))
    assert output_paths
    for output_path in output_paths:
        expected = pq.read_table(output_path)
        metadata = json.loads(expected.schema.metadata[b"compro"])
        model = Model(release_directory / "bundle", device="cpu", precision=metadata["precision"])
        actual = model.caption(
            release_directory / "feats.h5",
            controls,
            search=Search(no_repeat=metadata["no_repeat"], enforce=metadata.get("enforce", False)),
        )
        assert json.loads(actual.schema.metadata[b"compro"]).keys() >= metadata.keys()
        assert expected["grounding"].null_count == 0
        for name in expected.column_names:
            expected_values = expected[name].to_pylist()
            if pa.types.is_floating(expected[name].type):
                expected_values = pytest.approx(expected_values, abs=TOLERANCES[metadata["precision"]])
            assert actual[name].to_pylist() == expected_values, f"{output_path.name}: {name}"


def read_stored_names(directory):
    """Return {file name: tensor names, weight keys or JSON keys} for the checkpoint and the bundle in `directory`."""
    names = {}
    for path in directory.glob("*/*"):
        key = path.relative_to(directory).as_posix()
        names[key] = None
        if path.suffix == ".onnx":
            graph = onnx.load(path, load_external_data=False).graph
            names[key] = [value.name for value in (*graph.input, *graph.output)]
        elif path.suffix == ".safetensors":
            with safe_open(path, "np") as file:
                names[key] = sorted([*file.keys(), *(file.metadata() or {})])
        elif path.name in (CheckpointManifest.FILE, BundleManifest.FILE):
            names[key] = set(re.findall(r'"(\w+)":', path.read_text()))
    return names


@pytest.mark.slow
def test_writers_use_the_stored_names(tmp_path):
    with tarfile.open(ARCHIVES[-1]) as archive:
        archive.extractall(tmp_path / "released")
    (tmp_path / "current").mkdir()
    write_formats(tmp_path / "current")
    assert read_stored_names(tmp_path / "current") == read_stored_names(tmp_path / "released")


def test_score_reads_stored_output(release_directory):
    assert run_score_job(ScoreJob(tuple(release_directory.glob("out*.parquet"))))[0]["lp"] == 100


def test_newer_formats_are_rejected(release_directory, tmp_path):
    for manifest_class in (CheckpointManifest, BundleManifest):
        (tmp_path / manifest_class.FILE).write_text(json.dumps({"format": manifest_class.FORMAT + 1}))
        with pytest.raises(ComproError, match="newer compro"):
            manifest_class.load(tmp_path)
    with h5py.File(shutil.copy(release_directory / "feats.h5", tmp_path), "r+") as file:
        file.attrs["compro_format"] = 99
    with pytest.raises(ComproError, match="newer compro"):
        FeatureStore(tmp_path / "feats.h5")
