import os
import subprocess
import sys

import pytest

from compro_cli import environment
from compro_cli.devices import count_usable_cores, get_default_worker_count
from compro_cli.engine.session import SessionConfig, _build_session_options

OPT_OUT_NAMES = {"ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "RAY_USAGE_STATS_ENABLED"}
API_SCRIPT = """
import compro_cli.api
import onnxruntime
from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY
from compro_cli.parallel import WorkerPool

assert HF_HUB_DISABLE_TELEMETRY
with WorkerPool(1, onnxruntime.get_device) as pool:
    assert pool.run_task(str.endswith, "PU")
"""


@pytest.mark.slow
def test_api_and_worker_process_store_no_telemetry(tmp_path):
    # onnxruntime disables its telemetry if a variable such as CI is set, so the environment is built from scratch.
    variables = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "COMPRO"))}
    subprocess.run([sys.executable, "-c", API_SCRIPT], env=variables | {"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []


def test_environment_defaults_keep_user_values(monkeypatch):
    variables = dict.fromkeys([*OPT_OUT_NAMES, "OMP_NUM_THREADS"], "7")
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(environment, "read_cpu_quota", lambda: 2)
    environment.set_environment_defaults()
    assert os.environ == variables


@pytest.mark.parametrize(
    ("files", "expected_quota"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "9900000 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 4),
    ],
)
def test_cpu_quota_limits_threads_and_workers(monkeypatch, tmp_path, files, expected_quota):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(environment, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    environment.set_environment_defaults()
    assert os.environ.get("OMP_NUM_THREADS") == (expected_quota and str(expected_quota))
    assert count_usable_cores() == (expected_quota or 64)
    assert get_default_worker_count(True, 1000, 1, 1000) == (expected_quota or 64) - 1
    assert _build_session_options(SessionConfig()).intra_op_num_threads == (expected_quota or 0)
