import os
import subprocess
import sys

import pytest

# The replacement export lasts until both processes have started, and then long enough for them to contend.
EXPORT_SCRIPT = """
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from compro_cli.commands.app import main
from compro_cli.assets import STARTERS
from compro_cli.formats.manifests import BundleManifest, CheckpointManifest

marker_directory = Path(sys.argv.pop())


def write_bundle(output_directory, precisions, overwrite):
    while len(list(marker_directory.iterdir())) < 2:
        time.sleep(0.05)
    time.sleep(1)
    output_directory.mkdir()
    BundleManifest(checkpoint=CheckpointManifest.load(STARTERS / "base"), checkpoint_hash="").save(output_directory)


import compro_cli.bundle_cache

compro_cli.bundle_cache._create_exporter = lambda _: SimpleNamespace(write_bundle=write_bundle)

(marker_directory / str(os.getpid())).touch()
main()
"""


@pytest.mark.slow
def test_concurrent_first_runs_export_once(tmp_path):
    marker_directory = tmp_path / "markers"
    marker_directory.mkdir()
    command = [sys.executable, "-c", EXPORT_SCRIPT, "export", marker_directory]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
    processes = [subprocess.Popen(command, **options) for _ in range(2)]
    directories, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0], logs
    assert directories[0] == directories[1]
    assert "".join(logs).count("exporting") == 1
