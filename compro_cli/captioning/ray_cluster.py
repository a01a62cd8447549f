"""The connection to a Ray cluster, and the size of the actor pool that fills it."""

import logging
import math
import os
import signal
import sys
from dataclasses import dataclass
from importlib.util import find_spec

from compro_cli.devices import count_usable_cores
from compro_cli.errors import ComproError

NodeResources = dict[str, float]  # Ray omits a resource of which a node has none.


@dataclass(frozen=True, slots=True)
class ActorPoolPlan:
    actor_count: int
    cores_per_actor: int


def connect_to_ray(address: str) -> list[NodeResources]:
    """Connect to the cluster at `address`, or start one if it is "local", and return each live node's resources."""
    if find_spec("ray") is None:
        raise ComproError("--ray needs Ray Data: install compro with its `ray` extra")
    local_options = {}
    if address == "local":
        # Ray reads this on import. Without it, Ray listens on every interface, even if it is given 127.0.0.1.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray's own core count ignores the affinity mask.
        local_options = {"include_dashboard": False, "num_cpus": count_usable_cores()}
    import ray

    # ray.init installs SIGTERM handlers that abort the process, or exit with status 1 or 15.
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING, **local_options)
    except (ConnectionError, ValueError) as error:
        raise ComproError(f"--ray is {address}, but the connection failed: {error}") from error
    except SystemExit:
        sys.exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def plan_gpu_actors(nodes: list[NodeResources]) -> ActorPoolPlan:
    """Plan one actor per GPU, each with the share of cores that every GPU node can supply."""
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    cores_per_actor = min(int(node.get("CPU", 0) / node["GPU"]) for node in gpu_nodes)
    return ActorPoolPlan(sum(int(node["GPU"]) for node in gpu_nodes), max(cores_per_actor, 1))


def plan_cpu_actors(nodes: list[NodeResources], actor_bytes: float) -> ActorPoolPlan:
    """Plan one actor per core, or fewer actors with more cores each if a node lacks `actor_bytes` per core."""
    cpu_nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    if not cpu_nodes:
        return ActorPoolPlan(1, 1)  # An autoscaler may add a node. Otherwise, Ray warns that the actor is pending.
    required_core_count = max(math.ceil(node["CPU"] / max(node["memory"] // actor_bytes, 1)) for node in cpu_nodes)
    cores_per_actor = min(required_core_count, *(int(node["CPU"]) for node in cpu_nodes))
    return ActorPoolPlan(sum(int(node["CPU"] // cores_per_actor) for node in cpu_nodes), cores_per_actor)
