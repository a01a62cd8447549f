"""The base starter's speed on sampled controls, and the engine process's share of that work.

    python -m tests.benchmarks.host --device cuda --rows 40000
    python -m tests.benchmarks.host --one-layer

It runs CUDA's graphs, batch size and worker processes on any device. `--one-layer` makes that affordable on a CPU.
"""

import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import typer

from compro_cli.captioning.config import PipelineConfig
from compro_cli.captioning.executor import LocalExecutor
from compro_cli.engine.model_runner import ModelRunner
from compro_cli.engine.params import EngineConfig, Search
from compro_cli.features.store import FeatureSource, FeatureStore, write_features
from compro_cli.jobs.caption import CaptionJob, run_caption_job
from compro_cli.jobs.demo import DEMO_FEATURES_PATH
from compro_cli.tables.formats import TableFormat
from tests.cli import run_cli
from tests.conftest import truncate_gpt2

ROWS_PER_IMAGE = 5
CUDA_BATCH_SIZE = 1024


def write_inputs(directory, row_count):
    """Write noisy copies of the demo's images and controls sampled for them. Return their features' fp32 bytes."""
    rng = np.random.default_rng(0)
    with FeatureStore(DEMO_FEATURES_PATH) as store:
        originals = list(map(store.read_image, store.image_ids))
        extractor = store.extractor
    images = []
    for index in range(row_count // ROWS_PER_IMAGE):
        image = originals[index % len(originals)]
        noise = rng.normal(0, 0.1, image.features.shape).astype(np.float32)
        images.append(replace(image, image_id=str(index), features=image.features + noise))
    write_features(directory / "feats.h5", images, extractor)
    run_cli("controls", directory / "feats.h5", "--per-image", ROWS_PER_IMAGE, "-o", directory / "controls.parquet")
    return sum(image.features.nbytes for image in images)


def install_counters(monkeypatch):
    """Return a Counter of the calls of the instrumented methods, their CPU time, and the feature bytes loaded."""
    counters = Counter()

    def instrument_method(owner, name):
        method = getattr(owner, name)

        def run_method(self, *arguments):
            start_time = time.thread_time()
            result = method(self, *arguments)
            counters.update({name: 1, f"{name}_seconds": time.thread_time() - start_time})
            if name == "load_features":
                counters.update(feature_bytes=arguments[0].nbytes)
            return result

        monkeypatch.setattr(owner, name, run_method)

    instrument_method(ort.InferenceSession, "run_with_iobinding")
    for name in ("load_features", "run_prefill", "run_decode_step"):
        instrument_method(ModelRunner, name)
    run_tasks = LocalExecutor.run_tasks

    def run_timed_tasks(*arguments):
        counters.clear()  # An export also runs the graphs.
        counters["start_cpu_seconds"] = time.process_time()
        return run_tasks(*arguments)

    monkeypatch.setattr(LocalExecutor, "run_tasks", run_timed_tasks)
    return counters


def main(device: str = "cpu", rows: int = 2000, one_layer: bool = False, enforce: bool = True):
    with tempfile.TemporaryDirectory() as temporary_directory, pytest.MonkeyPatch.context() as monkeypatch:
        directory = Path(temporary_directory)
        image_bytes = write_inputs(directory, rows)
        if one_layer:
            truncate_gpt2(monkeypatch, directory)
        counters = install_counters(monkeypatch)
        is_cpu = device == "cpu"
        # With one thread, all of onnxruntime's CPU time is that of the calling thread.
        engine_config = replace(
            EngineConfig.from_options(device, "fp16", CUDA_BATCH_SIZE if is_cpu else None), thread_count=1
        )
        config = PipelineConfig(
            FeatureSource(directory / "feats.h5"), directory / "controls.parquet", search_params=Search(enforce=enforce)
        )
        output_path = directory / "out.parquet"
        stats = run_caption_job(
            CaptionJob(config, engine_config, output_path, TableFormat.PARQUET, worker_count=1 if is_cpu else None)
        )
        host_seconds = time.process_time() - counters["start_cpu_seconds"] - counters["run_with_iobinding_seconds"]
    row_count = stats.success_count + stats.error_count
    batch_count = counters["run_prefill"]
    step_count = counters["run_decode_step"] / batch_count
    print(f"{row_count} rows with {stats.error_count} errors: {row_count / stats.elapsed_seconds:.0f} a second")
    print(f"CPU time per row in the engine's process, outside onnxruntime: {1e6 * host_seconds / row_count:.0f} µs")
    print(f"onnxruntime runs per batch: {counters['run_with_iobinding'] / batch_count:.1f} for {step_count:.1f} steps")
    feature_share = counters["feature_bytes"] / image_bytes / ROWS_PER_IMAGE
    print(f"feature bytes sent, over those of each row's image in fp32: {feature_share:.3f}")


if __name__ == "__main__":
    typer.run(main)
