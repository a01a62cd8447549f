import re

import pytest

from compro_cli.assets import STARTERS
from compro_cli.devices import has_nvidia_driver
from compro_cli.jobs.demo import DEMO_CONTROLS_PATH, DEMO_FEATURES_PATH
from tests.cli import run_cli


def run_inspect(*arguments):
    """Return the output of `compro inspect` as {label: value}."""
    lines = run_cli("inspect", *arguments).stdout.splitlines()
    return dict(re.split("  +", line, maxsplit=1) for line in lines)


def test_inspect_reports_cuda_status():
    expected = "works on cuda:0" if has_nvidia_driver() else "not usable: this machine has no NVIDIA driver"
    assert run_inspect()["CUDA for caption"].startswith(expected)


def test_inspect_describes_features():
    properties = run_inspect(DEMO_FEATURES_PATH)
    assert properties["images"] == "4"
    assert properties["width"] == "768"
    assert properties["image cat"] == "0 image, 1 cat"


def test_inspect_describes_table():
    properties = run_inspect(DEMO_CONTROLS_PATH)
    assert properties["rows"] == "9"
    assert properties["rows with length"] == "4"


def test_inspect_describes_checkpoint_and_bundle(one_layer_bundle):
    checkpoint_properties = run_inspect(STARTERS / "base")
    bundle_properties = run_inspect(one_layer_bundle)
    assert checkpoint_properties["kind"] == "checkpoint, format 2"
    assert bundle_properties["kind"] == "bundle, format 2"
    assert checkpoint_properties["model hash"] == bundle_properties["model hash"]
    assert checkpoint_properties["length levels"] == "1-8, 9-11, 12-14, 15-25"


@pytest.mark.parametrize("relative_path", [".", "notes.txt", "missing"])
def test_inspect_rejects_unsupported_path_with_one_line_error(tmp_path, relative_path):
    (tmp_path / "notes.txt").write_text("notes")
    assert len(run_cli("inspect", tmp_path / relative_path, status=1).stderr.splitlines()) == 1
