"""The executor that runs the pipeline on Ray Data, with one engine per actor.

Ray's items are the indices of incomplete chunks. Each actor reads the table and the features itself, so only those
indices and the results cross the network. Ray is imported only after `connect_to_ray` has configured it.
"""

import logging
import math
import pickle
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from compro_cli.captioning.config import PipelineConfig
from compro_cli.captioning.executor import MAX_WORKER_COUNT, LocalExecutor, Workload
from compro_cli.captioning.pipeline import CaptionPipeline
from compro_cli.captioning.ray_cluster import connect_to_ray, plan_cpu_actors, plan_gpu_actors
from compro_cli.captioning.tasks import ChunkTask, TaskSource
from compro_cli.devices import CPU, Device
from compro_cli.engine.engine import load_engine
from compro_cli.engine.memory import get_memory_budget
from compro_cli.engine.params import EngineConfig
from compro_cli.errors import ComproError
from compro_cli.formats.bundle import Bundle
from compro_cli.progress import log
from compro_cli.tables.chunk import Chunk

# An actor returns its results an item at a time, so short chunks limit the work that is lost with it.
_BATCHES_PER_CHUNK = 2
_CHUNKS_PER_WORKER = 4  # An actor's worker processes are idle at the end of each item, which these chunks amortize.


class RayExecutor:
    """It needs a journal, from which it reads the results back in input order."""

    busy_seconds = None

    def __init__(
        self,
        address: str,
        config: PipelineConfig,
        engine_config: EngineConfig,
        bundle: Bundle,
        worker_count: int | None = None,
    ) -> None:
        """Connect to the cluster at `address`, or start one if it is "local".

        Each actor does its work per row in `worker_count` processes. None selects one per spare core.
        """
        nodes = connect_to_ray(address)
        has_gpu = any(node.get("GPU") for node in nodes)
        if engine_config.device not in (None, CPU) and not has_gpu:
            raise ComproError(f"--device is {engine_config.device}, but the Ray cluster has no GPU; try --device cpu")
        if has_gpu and engine_config.allows_cuda:
            self.device = Device("cuda")  # Ray exposes only its own GPU to each actor.
            plan = plan_gpu_actors(nodes)
            self._actor_resources = {"num_gpus": 1}
            default_worker_count = min(plan.cores_per_actor - 1, MAX_WORKER_COUNT)
        else:
            self.device = CPU
            bundle.require_precision(engine_config.resolve_precision(CPU))  # So that its size includes the graphs.
            bundle_bytes = sum(path.stat().st_size for path in bundle.directory.iterdir())
            plan = plan_cpu_actors(nodes, bundle_bytes + get_memory_budget(CPU))
            self._actor_resources = {"num_cpus": plan.cores_per_actor}
            default_worker_count = 0
        self.precision = engine_config.resolve_precision(self.device)
        self.chunk_size = engine_config.resolve_batch_size(self.device) * _BATCHES_PER_CHUNK
        self._actor_count = plan.actor_count
        self._worker_count = default_worker_count if worker_count is None else worker_count
        self._actor_arguments = {
            "config": config.resolve_paths(),
            "engine_config": replace(engine_config, device=self.device, thread_count=plan.cores_per_actor),
            "chunk_size": self.chunk_size,
            "worker_count": self._worker_count,
            "model_hash": bundle.manifest.checkpoint_hash,
        }

    def run_tasks(self, tasks: TaskSource) -> Generator[ChunkTask]:
        chunk_indices = [index for index, task in enumerate(tasks) if task.get_pending_rows()]
        if chunk_indices:
            actor_ids = set()
            for item in self._map_chunks(chunk_indices):
                if item["error"]:
                    raise ComproError(f"on a Ray worker, {item['error']}")
                tasks.record_payloads(pickle.loads(item["payloads"]))
                actor_ids.add(item["actor_id"])
            log.info("Ray actors that captioned rows: %d of %d", len(actor_ids), self._actor_count)
        yield from tasks

    def _map_chunks(self, chunk_indices: list[int]) -> Iterator[dict[str, Any]]:
        """Divide `chunk_indices` into items, and yield a CaptionActor's output for each, in order of completion."""
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.WARNING)
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data._internal.progress").setLevel(logging.ERROR)  # It warns about that setting.
        chunks_per_actor = math.ceil(len(chunk_indices) / self._actor_count)
        chunks_per_item = min(max(_CHUNKS_PER_WORKER * self._worker_count, 1), chunks_per_actor)
        items = [
            {"chunk_indices": chunk_indices[start : start + chunks_per_item]}
            for start in range(0, len(chunk_indices), chunks_per_item)
        ]
        # The size is fixed, because a pool with one task in flight per actor never reaches Ray's scale-up threshold.
        actor_pool = ray.data.ActorPoolStrategy(
            size=min(self._actor_count, len(items)), max_tasks_in_flight_per_actor=1
        )
        dataset = ray.data.from_items(items, override_num_blocks=len(items)).map(
            CaptionActor, fn_constructor_kwargs=self._actor_arguments, compute=actor_pool, **self._actor_resources
        )
        try:
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from batch.to_pylist()
        except ray.exceptions.RayError as error:
            raise ComproError(f"Ray failed; the same command resumes. {str(error).splitlines()[-1]}") from error

    def close(self) -> None:
        import ray

        ray.shutdown()


class CaptionActor:
    """Captions chunks by index, through a pipeline of its own."""

    def __init__(
        self, config: PipelineConfig, engine_config: EngineConfig, chunk_size: int, worker_count: int, model_hash: str
    ) -> None:
        def create_executor(workload: Workload) -> LocalExecutor:
            if workload.bundle.manifest.checkpoint_hash != model_hash:
                raise ComproError("the model differs from the driver's; install the same compro on every node")
            executor = LocalExecutor(workload, partial(load_engine, workload.bundle, engine_config), worker_count)
            executor.chunk_size = chunk_size  # Chunk indices must mean the same rows here as on the driver.
            return executor

        log.setLevel(logging.ERROR)  # The driver logs the same warnings about the inputs.
        self._startup_error = ""
        try:
            self._pipeline = CaptionPipeline(config, create_executor)
            self._chunks = enumerate(self._pipeline.chunks)
            self._last_chunk_index = -1
        except (ComproError, OSError) as error:
            # It is returned with the first item, because Ray restarts an actor whose constructor raises indefinitely.
            self._startup_error = str(error)

    def __call__(self, item: dict[str, list[int]]) -> dict[str, Any]:
        import ray

        output = {"actor_id": ray.get_runtime_context().get_actor_id(), "payloads": b"", "error": self._startup_error}
        if self._startup_error:
            return output
        try:
            chunks = [self._read_chunk(chunk_index) for chunk_index in item["chunk_indices"]]
            tasks = self._pipeline.complete_tasks(chunks, sum(map(len, chunks)))
            payloads = {index: payload for task in tasks for index, payload in task.payloads.items()}
        except (ComproError, OSError) as error:  # Ray would log its traceback.
            return output | {"error": str(error)}
        return output | {"payloads": pickle.dumps(payloads)}

    def _read_chunk(self, chunk_index: int) -> Chunk:
        if chunk_index <= self._last_chunk_index:  # Ray is retrying the chunk of an actor that died.
            self._chunks = enumerate(self._pipeline.chunks)
        self._last_chunk_index = chunk_index
        return next(chunk for index, chunk in self._chunks if index == chunk_index)
