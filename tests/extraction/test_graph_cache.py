import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from compro_cli.devices import CudaError, has_nvidia_driver
from compro_cli.errors import ComproError
from compro_cli.extraction.graph_cache import ExportedModel, VisionModel, list_graph_directories
from tests.cli import parse_json_lines, run_cli_process

EXPORTER = "compro_cli.extraction.graphs.detr.export_detr"


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_concurrent_loads_export_once(empty_cache, monkeypatch):
    precisions = []

    def export_model(output_directory, precision):
        precisions.append(precision)
        (output_directory / "image.onnx").touch()

    monkeypatch.setattr(EXPORTER, export_model)
    with ThreadPoolExecutor(4) as executor:
        models = list(executor.map(ExportedModel.load, [VisionModel.DETR] * 4, ["cpu"] * 4))
    assert precisions == ["int8"]
    assert {model.directory for model in models} == set(filter(lambda path: path.exists(), list_graph_directories()))


def test_failed_export_is_not_cached(empty_cache, monkeypatch):
    def export_model(output_directory, precision):
        (output_directory / "image.onnx").touch()
        raise ComproError("interrupted")

    monkeypatch.setattr(EXPORTER, export_model)
    with pytest.raises(ComproError, match="interrupted"):
        ExportedModel.load(VisionModel.DETR, "cpu")
    assert not any(directory.exists() for directory in list_graph_directories())


@pytest.mark.skipif(has_nvidia_driver(), reason="CUDA may be usable")
def test_requested_cuda_device_does_not_fall_back():
    with pytest.raises(CudaError, match="no NVIDIA driver"):
        ExportedModel.load(VisionModel.DETR, "cuda")


@pytest.mark.slow
def test_caption_of_images_imports_no_torch(tmp_path, demo_image_directory, one_layer_bundle):
    for model in (VisionModel.DETR, VisionModel.SIGLIP_IMAGE, VisionModel.OWLVIT):
        ExportedModel.load(model, "auto")
    shutil.copy(demo_image_directory / "coffee.png", tmp_path)
    arguments = ["caption", tmp_path, "--model", one_layer_bundle, "--mention", "saucer", "--max-words", 6]
    result = run_cli_process(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    (row,) = parse_json_lines(result.stdout)
    assert "saucer" in row["caption"]
    imported_packages = set(re.findall(r"^import time:.*\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "onnxruntime" in imported_packages
    assert imported_packages.isdisjoint({"torch", "transformers", "onnxscript"})
