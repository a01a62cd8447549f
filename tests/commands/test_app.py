import re

import pytest

from compro_cli.commands.app import app
from compro_cli.jobs.demo import DEMO_FEATURES_PATH
from tests.cli import format_json_lines, run_cli

ESCAPE_SEQUENCE = "\x1b]0;title\x07"
ESCAPED_TEXT = r"\x1b]0;title\x07"


@pytest.mark.parametrize("command", ["", *(command.name for command in app.registered_commands)])
def test_short_help_option_shows_no_python_types(command):
    help_text = run_cli(*command.split(), "-h").stdout
    assert "Usage:" in help_text
    assert not re.search(r"<(bool|list|tuple)", help_text)


def test_error_line_escapes_file_name(tmp_path):
    assert ESCAPED_TEXT in run_cli("inspect", tmp_path / ESCAPE_SEQUENCE, status=1).stderr


def test_inspect_escapes_column_name(tmp_path):
    path = tmp_path / "controls.jsonl"
    path.write_text(format_json_lines([{"image_id": "cat", ESCAPE_SEQUENCE: 1}]))
    assert ESCAPED_TEXT in run_cli("inspect", path).stdout


def test_row_warning_escapes_invalid_line(one_layer_bundle, tmp_path):
    path = tmp_path / "controls.jsonl"
    path.write_text(format_json_lines([{"image_id": "missing"}]) + f"invalid {ESCAPE_SEQUENCE}\n")
    stderr = run_cli("caption", DEMO_FEATURES_PATH, path, "--model", one_layer_bundle, "-q", status=3).stderr
    assert ESCAPED_TEXT in stderr
    assert "\x1b" not in stderr
