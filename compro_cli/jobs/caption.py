"""`compro caption`: features and controls to captions with compliance scores."""

import time
from collections import Counter, defaultdict
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa

from compro_cli.captioning.config import PipelineConfig
from compro_cli.captioning.executor import MAX_WORKER_COUNT, Executor, LocalExecutor, Workload
from compro_cli.captioning.outputs import CaptionOutput
from compro_cli.captioning.pipeline import CaptionPipeline
from compro_cli.devices import get_default_worker_count, has_nvidia_driver
from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig
from compro_cli.errors import ComproError
from compro_cli.extraction.image_sets import ImageSet
from compro_cli.progress import JobStats
from compro_cli.signals.compliance import SCORE_COLUMNS
from compro_cli.tables.formats import DatasetFormat, TableFormat
from compro_cli.tables.writers import ResultRows, TableWriter

_MIN_ROWS_PER_WORKER = 1000
_AVERAGED_COLUMNS = [name for name, type in SCORE_COLUMNS.items() if type in (pa.bool_(), pa.float64())]


@dataclass(frozen=True, slots=True)
class CaptionJob:
    pipeline_config: PipelineConfig
    engine_config: EngineConfig = field(default_factory=EngineConfig)
    output_path: Path | None = None  # None writes to standard output.
    output_format: TableFormat | DatasetFormat = TableFormat.JSONL
    overwrite: bool = False
    worker_count: int | None = None  # None selects enough to keep the device busy.
    ray_address: str | None = None  # A cluster's address, or "local".


@dataclass(slots=True)
class CaptionStats(JobStats):
    elapsed_seconds: float = 0  # From the first row read to the output's commit. Loading the model is excluded.
    model_seconds: float | None = None  # The part of that time in which the model was generating.
    omitted_count: int = 0  # The output rows that `only_compliant` left out, including errors.
    score_counts: Counter[str] = field(default_factory=Counter)  # By column, the number of rows with a score.
    score_totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def record_results(self, rows: ResultRows) -> None:
        for row in rows:
            if row["error"] is None:
                self.success_count += 1
            else:
                self.record_error(f"row {row['row']}: {row['error']}")
        for column in _AVERAGED_COLUMNS:
            scores = [row[column] for row in rows if row.get(column) is not None]
            if scores:
                self.score_counts[column] += len(scores)
                self.score_totals[column] += sum(scores)

    def compute_mean_scores(self) -> dict[str, float]:
        return {column: self.score_totals[column] / count for column, count in sorted(self.score_counts.items())}


def run_caption_job(job: CaptionJob, writer: TableWriter | None = None) -> CaptionStats:
    """Caption every row of `job`. A `writer` replaces standard output."""
    config = job.pipeline_config
    output = CaptionOutput(job.output_path, job.output_format, job.overwrite)
    # Checked before any image is extracted, and again once all input files are known.
    output.validate_path(config, config.list_input_paths())
    if job.ray_address and isinstance(config.features, ImageSet):
        raise ComproError("Ray's workers cannot read this machine's image cache; run `compro extract` first")
    allow_streaming = job.output_path is None and job.output_format is TableFormat.JSONL
    stats = CaptionStats()
    with CaptionPipeline(config, partial(_create_executor, job), allow_streaming=allow_streaming) as pipeline:
        start_time = time.perf_counter()
        _write_results(pipeline, output, writer, stats)
        stats.elapsed_seconds = time.perf_counter() - start_time
        stats.model_seconds = pipeline.executor.busy_seconds
    return stats


def _create_executor(job: CaptionJob, workload: Workload) -> Executor:
    if job.ray_address:
        from compro_cli.captioning.ray_executor import RayExecutor  # Ray is an optional dependency.

        return RayExecutor(job.ray_address, job.pipeline_config, job.engine_config, workload.bundle, job.worker_count)
    worker_count = job.worker_count
    if worker_count is None:
        uses_cuda = job.engine_config.allows_cuda and has_nvidia_driver()
        row_count = workload.count_rows() or 0
        worker_count = get_default_worker_count(uses_cuda, row_count, _MIN_ROWS_PER_WORKER, MAX_WORKER_COUNT)
    return LocalExecutor(workload, partial(load_engine, workload.bundle, job.engine_config), worker_count)


def _write_results(
    pipeline: CaptionPipeline, output: CaptionOutput, custom_writer: TableWriter | None, stats: CaptionStats
) -> None:
    with (
        nullcontext((custom_writer, None)) if custom_writer else output.open_writer(pipeline, stats) as (
            writer,
            journal,
        ),
        # Closing the generator stops its threads before the journal closes.
        closing(pipeline.generate_results(journal)) as completed_chunks,
    ):
        for chunk, results in completed_chunks:
            stats.record_results(results)
            stats.omitted_count += len(results) - pipeline.write_results(writer, chunk, results)
