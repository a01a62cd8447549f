"""Start-up time, and the growth of time and memory with the row count. Each time is that of the whole command.

python tests/benchmarks/scaling.py rows feats.h5 tables/test.parquet    # The starter, on N and 10 N real rows.
python tests/benchmarks/scaling.py million                              # Everything but the cost of the model.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from compro_cli.assets import DEMO

STARTUP_ROW = '{"image_id": "photographer", "mention": ["person"], "max_words": 8, "tense": "v-ing"}'
STARTUP_RUN_COUNT = 5
FEATURE_DIM = 64
VOCABULARY_SIZE = 32
REGION_LABELS = ["image", "dog", "ball", "tree"]
IMAGES_PER_ROW = 0.075
SMALL_NETWORK_SETTINGS = {
    "width": 8,
    "region_width": 8,
    "layers": 1,
    "heads": 1,
    "content_prompt": 1,
    "structure_prompt": 1,
    "lead_prompt": 0,
}

app = typer.Typer()


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float


def measure_caption_command(*arguments, stdin_text=""):
    command = [sys.executable, "-m", "compro_cli", "caption", *map(str, arguments), "--quiet", "--device", "cpu"]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    process.stdin.write(stdin_text)
    process.stdin.close()
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    assert wait_status == 0
    return Measurement(time.perf_counter() - start_time, resource_usage.ru_maxrss / 1024)


def print_scaling(measurements_by_row_count):
    for row_count, measurement in measurements_by_row_count.items():
        print(f"{row_count} rows: {measurement.seconds:.1f} s, {measurement.peak_megabytes:.0f} MB")
    small_job, large_job = measurements_by_row_count.values()
    time_ratio = large_job.seconds / small_job.seconds
    memory_ratio = large_job.peak_megabytes / small_job.peak_megabytes
    print(f"10 times the rows: {time_ratio:.2f} times the time, {memory_ratio:.2f} times the memory")


@app.command("rows")
def measure_real_rows(features_path: Path, controls_path: Path, row_count: int = 240, model: str = "base"):
    """Measure start-up, and the first ROW_COUNT and 10 ROW_COUNT rows of CONTROLS_PATH."""
    startup_arguments = [DEMO / "feats.h5", "-", "--model", model]
    measure_caption_command(*startup_arguments, stdin_text=STARTUP_ROW)  # The first run may export the model.
    seconds = [
        measure_caption_command(*startup_arguments, stdin_text=STARTUP_ROW).seconds for _ in range(STARTUP_RUN_COUNT)
    ]
    print(f"start-up to first caption: median {statistics.median(seconds):.2f} s, maximum {max(seconds):.2f} s")
    measurements = {}
    with tempfile.TemporaryDirectory() as directory:
        for job_row_count in (row_count, 10 * row_count):
            table_path = Path(directory, f"{job_row_count}.parquet")
            pq.write_table(pq.read_table(controls_path).slice(0, job_row_count), table_path)
            options = ["-o", table_path.with_stem(f"out-{job_row_count}"), "--model", model]
            measurements[job_row_count] = measure_caption_command(features_path, table_path, *options)
    print_scaling(measurements)


@app.command(hidden=True)
def write_inputs(directory: Path, row_counts: list[int]):
    """Write synthetic tables and features, and a bundle with a one-layer GPT-2. The full model would need hours."""
    from speed import write_untrained_bundle
    from transformers import GPT2Config, GPT2Model

    from compro_cli.features.image_features import ImageFeatures
    from compro_cli.features.store import write_features
    from compro_cli.training.config import TrainingOverrides

    gpt2 = GPT2Model(GPT2Config(n_layer=1, n_inner=8)).eval().requires_grad_(False)
    overrides = TrainingOverrides("compact", settings=SMALL_NETWORK_SETTINGS)
    write_untrained_bundle(directory / "bundle", gpt2, overrides, FEATURE_DIM, VOCABULARY_SIZE)
    rng = np.random.default_rng(0)
    boxes = np.ones((len(REGION_LABELS), 4), np.float32)
    for row_count in row_counts:
        image_count = int(row_count * IMAGES_PER_ROW)
        images = (
            ImageFeatures(
                str(index), rng.random((len(boxes), FEATURE_DIM), np.float32), boxes, np.ones(2), REGION_LABELS
            )
            for index in range(image_count)
        )
        write_features(directory / f"{row_count}.h5", images, "random")
        columns = {
            "image_id": np.arange(row_count) * image_count // row_count,
            "max_words": np.ones(row_count, int),
            "note": rng.random(row_count),
        }
        pq.write_table(pa.table(columns), directory / f"{row_count}.parquet")


@app.command("million")
def measure_synthetic_rows(row_count: int = 100_000):
    """Measure ROW_COUNT and 10 ROW_COUNT synthetic rows."""
    row_counts = [row_count, 10 * row_count]
    measurements = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # Another process writes the inputs, because a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, __file__, "write-inputs", directory, *map(str, row_counts)], check=True)
        for job_row_count in row_counts:
            input_paths = [directory / f"{job_row_count}.h5", directory / f"{job_row_count}.parquet"]
            output_path = directory / f"out-{job_row_count}.parquet"
            options = ["-o", output_path, "--model", directory / "bundle", "--beams", 1, "--batch-size", 256]
            measurements[job_row_count] = measure_caption_command(*input_paths, *options)
            assert pq.read_metadata(output_path).num_rows == job_row_count
    print_scaling(measurements)


if __name__ == "__main__":
    app()
