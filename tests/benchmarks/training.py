"""Measures the speed of `compro train` on synthetic features and captions that have COCO's sizes.

python -m tests.benchmarks.training --device cpu    # the training process's time per row outside torch's operators
python -m tests.benchmarks.training --device cuda   # rows per second, for cross-entropy and for REINFORCE
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from compro_cli.assets import STARTERS
from compro_cli.features.image_features import EMPTY_LABEL, ImageFeatures
from compro_cli.features.store import FeatureSource, write_features
from compro_cli.formats.manifests import CheckpointManifest, ModelSize

# Worker processes import this module, so the functions below import torch themselves.

ROWS_PER_IMAGE = 5
DETECTION_COUNT = 8
BOX_COUNT = 8
FULL_BATCH_SIZE = 448
WARMUP_STEP_COUNT = 6
NARROW_WIDTH = 12
NOUNS = ["man", "woman", "dog", "cat", "table", "street", "kite", "pizza", "giraffe", "skateboard", "bench", "field"]
MODIFIERS = ["a", "the", "a red", "a small", "an old", "a wooden", "a large white", "a black", "a young"]
VERBS = [" sits on ", " is standing near ", " looking at ", " next to ", " walks by ", " holding "]
PREPOSITIONS = [" in ", " with ", " in front of ", " on ", " under "]


def generate_row(image_id, rng):
    """Return a row of about 11 words and 3 sets."""
    reference = ""
    spans = []
    for connector in ["", rng.choice(VERBS), *rng.choices(PREPOSITIONS, k=rng.choice([0, 1, 1, 2]))]:
        phrase = f"{rng.choice(MODIFIERS)} {rng.choice(NOUNS)}"
        reference += connector + phrase
        spans.append([len(reference) - len(phrase), len(reference)])
    box_indices = range(1 + DETECTION_COUNT, 1 + DETECTION_COUNT + BOX_COUNT)
    regions = [rng.sample(box_indices, rng.choice([1, 1, 1, 3])) for _ in spans]
    return {"image_id": image_id, "regions": regions, "reference": reference, "spans": spans, "sampling_weight": 20}


def write_inputs(directory, image_count, feature_dim=768):
    """Write feats.h5, train.parquet and val.parquet."""
    from compro_cli.models.checkpoint import Checkpoint

    starter = Checkpoint.load(STARTERS / "base")
    rng = np.random.default_rng(0)

    def generate_image(image_id):
        labels = ["image", *rng.choice(NOUNS, DETECTION_COUNT), *[EMPTY_LABEL] * BOX_COUNT]
        noise = rng.standard_normal((len(labels), feature_dim), np.float32)
        boxes = np.sort(rng.uniform(0, 256, (len(labels), 2, 2)), axis=1).reshape(-1, 4).astype(np.float32)
        features = starter.statistics.mean[:feature_dim] + starter.statistics.std[:feature_dim] * noise
        return ImageFeatures(image_id, features, boxes, np.array([256, 256]), labels)

    image_ids = list(map(str, range(image_count)))
    write_features(directory / "feats.h5", map(generate_image, image_ids), starter.manifest.extractor)
    row_rng = Random(0)
    table = pa.Table.from_pylist([generate_row(image_id, row_rng) for image_id in image_ids * ROWS_PER_IMAGE])
    pq.write_table(table, directory / "train.parquet")
    pq.write_table(table[:8], directory / "val.parquet")


def measure_training(directory, device, read_clock, settings, method="references", init_model=None, worker_count=None):
    """Train for one epoch, and return the batch size and the rows per unit of `read_clock` after the warmup."""
    from compro_cli.jobs.train import TrainJob, run_train_job
    from compro_cli.training.config import MethodName, TrainingOverrides
    from compro_cli.training.optimizer import ScheduledOptimizer

    minimize_loss = ScheduledOptimizer.minimize_loss
    readings = []

    def minimize_and_measure(optimizer, loss, step):
        minimize_loss(optimizer, loss, step)
        if step + 1 in (WARMUP_STEP_COUNT, optimizer.total_step_count):
            readings.append((step, read_clock()))

    job = TrainJob(
        FeatureSource(directory / "feats.h5"),
        directory / "train.parquet",
        directory / "val.parquet",
        directory / method,
        TrainingOverrides(settings={"epochs": 1, "sorter": False} | settings, method=MethodName(method)),
        device=device,
        init_model=init_model,
        worker_count=worker_count,
    )
    with patch.object(ScheduledOptimizer, "minimize_loss", minimize_and_measure):
        run_train_job(job)
    batch_size = CheckpointManifest.load(job.output_directory).training_history["batch_size"]
    step_count, duration = np.subtract(readings[1], readings[0])
    return batch_size, step_count * batch_size / duration


def measure_cuda_throughput(directory, device, size):
    import torch

    def read_clock():
        torch.cuda.synchronize(device)
        return time.perf_counter()

    write_inputs(directory, image_count=6000)
    print(torch.cuda.get_device_name(device))
    # Each row count is a multiple of the batch sizes, and far above what the workers prefetch during the warmup.
    for method, row_count in (("references", 8960 * 40), ("reinforce", 8960 * 2)):
        batch_size, rows_per_second = measure_training(directory, device, read_clock, {"rows": row_count}, method, size)
        peak_gibibytes = torch.cuda.max_memory_allocated(device) / 2**30
        print(
            f"{size} {method}: {rows_per_second:.0f} rows/s at batch {batch_size}; torch peak {peak_gibibytes:.1f} GiB"
        )
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def measure_host_time(directory):
    """Use narrow models with the real numbers of layers, since the work outside the operators is the same for both."""
    import torch
    from torch.overrides import TorchFunctionMode
    from transformers import GPT2Config, GPT2Model

    class OperatorTimer(TorchFunctionMode):
        seconds = 0.0
        call_count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            start_time = time.thread_time()
            result = function(*args, **(kwargs or {}))
            self.seconds += time.thread_time() - start_time
            self.call_count += 1
            return result

        def read_clock(self, seconds_per_call=0):
            """Return the process's CPU time outside the operators, less this timer's overhead of `seconds_per_call`."""
            return time.process_time() - self.seconds - self.call_count * seconds_per_call

    # The overhead is measured with warm caches, where it is lowest, so the result is an upper bound.
    tensor = torch.ones(1)
    with OperatorTimer() as timer:
        start_time = timer.read_clock()
        for _ in range(10_000):
            tensor.dim()
        seconds_per_call = (timer.read_clock() - start_time) / timer.call_count

    write_inputs(directory, image_count=200, feature_dim=NARROW_WIDTH)
    torch.set_num_threads(1)
    gpt2 = GPT2Model(
        GPT2Config(n_embd=NARROW_WIDTH, n_head=1, activation_function="gelu_pytorch_tanh", use_cache=False)
    )
    settings = {"width": 8, "region_width": 8, "heads": 1, "full_softmax": False, "int8": False}
    settings |= {"batch_size": FULL_BATCH_SIZE, "rows": FULL_BATCH_SIZE * 4 * WARMUP_STEP_COUNT}
    with (
        patch.object(ModelSize, "hidden_size", NARROW_WIDTH),
        patch.object(GPT2Model, "from_pretrained", lambda *_, **__: gpt2.eval()),
        patch("compro_cli.training.trainer.SAVE_INTERVAL_SECONDS", math.inf),  # A GPU saves once in hundreds of steps.
        OperatorTimer() as timer,
    ):
        batch_size, rows_per_second = measure_training(
            directory, "cpu", lambda: timer.read_clock(seconds_per_call), settings, worker_count=1
        )
    print(f"{seconds_per_call * 1e6:.1f} µs of timer overhead per call is subtracted")
    print(f"{1e6 / rows_per_second:.1f} µs of CPU time per row outside torch's operators, at batch {batch_size}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="base", choices=list(ModelSize), help="The starter to train on CUDA.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.device == "cpu":
            measure_host_time(Path(directory))
        else:
            measure_cuda_throughput(Path(directory), arguments.device, arguments.size)


if __name__ == "__main__":
    main()
