import json
import subprocess
import sys

import pytest

from tests.cli import parse_json_lines, run_cli
from tests.training.runs import FEATURES_PATH, SMALL_MODEL, format_settings


@pytest.mark.slow
def test_registered_signal_is_trained_exported_captioned_and_scored(tmp_path, pytestconfig):
    table_path = tmp_path / "train.jsonl"
    table_path.write_text('{"image_id": "cat", "reference": ["A brown cat", "A furry cat"]}')
    controls_path = tmp_path / "controls.csv"
    controls_path.write_text("image_id,color\ncat,named\ncat,unnamed\n")
    checkpoint_directory = tmp_path / "checkpoint"
    bundle_directory = tmp_path / "bundle"
    output_path = tmp_path / "out.jsonl"
    settings = format_settings(epochs=50, learning_rate=1e-2, drop_structure=0, dropout=0, **SMALL_MODEL)
    train_options = ["--val", table_path, "-o", checkpoint_directory, "--signals", "color", *settings]
    commands = [
        ["train", FEATURES_PATH, table_path, *train_options],
        ["export", "--checkpoint", checkpoint_directory, "-o", bundle_directory],
        ["caption", FEATURES_PATH, controls_path, "--model", bundle_directory, "-o", output_path],
        ["score", output_path, "--json"],
    ]

    # A subprocess keeps the signal out of this process's registry.
    process = subprocess.run(
        [sys.executable, "-m", "tests.signals.color_signal", tmp_path / "cache", json.dumps(commands, default=str)],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stderr
    rows = parse_json_lines(output_path.read_text())
    assert [(row["caption"], row["color_ok"]) for row in rows] == [("A brown cat", True), ("A furry cat", True)]
    scores = json.loads(process.stdout.removeprefix(f"{bundle_directory}\n"))
    assert scores["color_precision"] == 100
    result = run_cli("caption", FEATURES_PATH, "--model", bundle_directory, status=1)
    assert "signal color, which this version of compro lacks" in result.stderr
