"""Interrupted, sharded, multi-process and Ray jobs, each compared with one uninterrupted single-process run."""

import os
import random
import resource
import signal
import time
from contextlib import suppress
from functools import partial
from itertools import combinations

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from compro_cli.devices import count_usable_cores
from compro_cli.extraction.config import EXTRACTOR
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import write_features
from compro_cli.jobs.demo import DEMO_FEATURES_PATH
from tests.cli import format_json_lines, parse_json_lines, run_cli, run_cli_process, start_cli, wait_for_journal_writes

pytestmark = pytest.mark.slow

IMAGE_IDS = ["cat", "coffee", "astronaut", "photographer", "missing"]
ROW_COUNT = 400  # Enough that a job outlasts five interruptions.


@pytest.fixture(scope="module")
def controls_path(tmp_path_factory):
    rows = [
        {"image_id": IMAGE_IDS[index % 5], "max_words": 2 + index % 3, "regions": [index % 2], "note": index}
        for index in range(ROW_COUNT)
    ]
    path = tmp_path_factory.mktemp("controls") / "controls.jsonl"
    path.write_text(format_json_lines(rows))
    return path


@pytest.fixture(scope="module")
def build_command(one_layer_bundle, controls_path):
    def build_arguments(output_path, controls_path=controls_path):
        options = ["--model", one_layer_bundle, "--max-errors", ROW_COUNT // 5, "--beams", 2, "--batch-size", 2]
        return ["caption", DEMO_FEATURES_PATH, controls_path, "-o", output_path, *options]

    return build_arguments


@pytest.fixture(scope="module")
def expected_rows(build_command, controls_path):
    output_path = controls_path.with_name("expected.parquet")
    run_cli(*build_command(output_path))
    return pq.read_table(output_path).to_pylist()


def assert_equal_within_rounding(actual_rows, expected_rows):
    assert [row | {"logprob": None} for row in actual_rows] == [row | {"logprob": None} for row in expected_rows]
    expected_logprobs = [row["logprob"] or 0 for row in expected_rows]
    assert [row["logprob"] or 0 for row in actual_rows] == pytest.approx(expected_logprobs, abs=1e-4)


def test_interrupted_job_resumes_to_same_result(build_command, controls_path, expected_rows, tmp_path):
    output_path = tmp_path / "out.parquet"
    rng = random.Random(0)
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        with start_cli(*build_command(output_path), preexec_fn=restore_sigint) as process:
            wait_for_journal_writes(process, output_path, rng.randint(2, 3))
            time.sleep(rng.uniform(0, 0.03))
            process.send_signal(signal_number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode != 0
        assert not output_path.exists()

    assert "length_rule" in run_cli(*build_command(output_path), "--length-rule", "off", status=1).stderr
    edited_path = tmp_path / "edited.jsonl"
    edited_path.write_text(controls_path.read_text().replace("cat", "coffee"))
    assert "controls (was" in run_cli(*build_command(output_path, edited_path), status=1).stderr

    assert "resuming" in run_cli(*build_command(output_path)).stderr
    assert pq.read_table(output_path).to_pylist() == expected_rows
    assert sorted(tmp_path.iterdir()) == [edited_path, output_path]


def test_job_resumes_after_full_disk(build_command, expected_rows, tmp_path):
    output_path = tmp_path / "out.parquet"
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (60_000, 60_000))
    result = run_cli_process(*build_command(output_path), status=1, preexec_fn=limit_file_size)
    assert "space" in result.stderr.splitlines()[-1]
    assert not output_path.exists()
    assert "resuming" in run_cli(*build_command(output_path)).stderr
    assert pq.read_table(output_path).to_pylist() == expected_rows


def test_shards_partition_rows_by_image(build_command, expected_rows, tmp_path):
    for index in range(3):
        run_cli(*build_command(tmp_path / f"{index}.parquet"), "--shard", f"{index}/3")
    shards = [pq.read_table(path).to_pylist() for path in tmp_path.iterdir()]
    image_id_sets = [{row["image_id"] for row in rows} for rows in shards]
    assert all(first.isdisjoint(second) for first, second in combinations(image_id_sets, 2))
    assert sum(map(bool, shards)) > 1
    merged_rows = sorted((row for rows in shards for row in rows), key=lambda row: row["row"])
    assert_equal_within_rounding(merged_rows, expected_rows)


def test_worker_processes_give_same_result(build_command, expected_rows, tmp_path):
    run_cli_process(*build_command(tmp_path / "out.parquet"), "--workers", 2)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected_rows


def wait_for_actor_processes(process, actor_count, timeout=120):
    deadline = time.monotonic() + timeout
    while True:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"no {actor_count} Ray actors within {timeout} s"
        with suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(process.pid).children(recursive=True)
            actors = [child for child in descendants if "CaptionActor" in " ".join(child.cmdline())]
            if len(actors) == actor_count:
                return actors
        time.sleep(0.1)


def list_listening_addresses(process):
    pids = {child.pid for child in psutil.Process(process.pid).children(recursive=True)} | {process.pid}
    sockets = [socket for socket in psutil.net_connections() if socket.pid in pids]
    return {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets if socket.status == psutil.CONN_LISTEN}


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
def test_ray_job_uses_two_actors_and_survives_killed_actor(build_command, expected_rows, tmp_path):
    output_path = tmp_path / "out.parquet"
    # Without this file in HOME, Ray's head process queries the cloud providers' metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    use_two_cores = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:2])
    arguments = [*build_command(output_path), "--ray", "local", "--device", "cpu"]
    with start_cli(*arguments, env={"HOME": str(tmp_path)}, preexec_fn=use_two_cores) as process:
        try:
            first_actor, second_actor = wait_for_actor_processes(process, 2)
            # The job must advance while either actor is suspended. The second is killed with a chunk in flight.
            first_actor.suspend()
            wait_for_journal_writes(process, output_path, 3)
            second_actor.suspend()
            first_actor.resume()
            wait_for_journal_writes(process, output_path, 3)
            assert list_listening_addresses(process) == {"127.0.0.1"}
            second_actor.kill()
            _, stderr = process.communicate()
        finally:
            process.terminate()
    assert process.returncode == 0, stderr
    assert "Ray actors that captioned rows: 2 of 2" in stderr
    assert_equal_within_rounding(pq.read_table(output_path).to_pylist(), expected_rows)


def test_largest_rows_fit_memory_limit(starter_bundle, demo_images, tmp_path):
    cat = demo_images["cat"]
    images = [
        ImageFeatures(str(count), np.resize(cat.features, (count, 768)), np.resize(cat.boxes, (count, 4)))
        for count in (1000, 1001)
    ]
    write_features(tmp_path / "features.h5", images, EXTRACTOR)
    largest = {"image_id": 1000, "regions": np.arange(1000).reshape(20, 50).tolist(), "min_words": 25, "max_words": 60}
    rows = [largest, largest | {"image_id": 1001}, largest | {"regions": [0] * 21}, largest | {"max_words": 61}]
    rows += [{"image_id": 1000, "max_words": 1}] * 30
    result = run_cli_process(
        *("caption", tmp_path / "features.h5", "-", "--device", "cpu"),
        rows=rows,
        status=3,
        env={"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=partial(resource.setrlimit, resource.RLIMIT_DATA, (3 << 30, 3 << 30)),
    )
    results = parse_json_lines(result.stdout)
    assert 25 <= results[0]["n_words"] <= 60
    assert [row["n_words"] for row in results[1:]] == [None, None, None] + [1] * 30
    for row, limit in zip(results[1:4], ("1000", "limit is 20", "from 1 to 60"), strict=True):
        assert limit in row["error"]
