import signal
import sys
from types import SimpleNamespace

import pytest

from compro_cli.captioning import ray_cluster
from compro_cli.captioning.ray_cluster import ActorPoolPlan, connect_to_ray, plan_cpu_actors, plan_gpu_actors


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"CPU": 8, "memory": 32}, {"CPU": 4, "memory": 8}, {"memory": 1}], ActorPoolPlan(12, 1)),
        ([{"CPU": 64, "memory": 32}], ActorPoolPlan(16, 4)),
        ([{"CPU": 4, "memory": 1}], ActorPoolPlan(1, 4)),
        ([{"memory": 8}], ActorPoolPlan(1, 1)),
    ],
)
def test_plan_cpu_actors_fills_cores_within_memory(nodes, expected):
    assert plan_cpu_actors(nodes, actor_bytes=2) == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"CPU": 32, "GPU": 4}, {"CPU": 16, "GPU": 1}, {"CPU": 2}], ActorPoolPlan(5, 8)),
        ([{"CPU": 2, "GPU": 4}], ActorPoolPlan(4, 1)),
    ],
)
def test_plan_gpu_actors_uses_every_gpu(nodes, expected):
    assert plan_gpu_actors(nodes) == expected


def mock_ray(monkeypatch, init):
    """Replace Ray, which test_large_jobs.py starts once for the whole suite."""
    monkeypatch.setattr(ray_cluster, "find_spec", lambda name: name)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=init, nodes=list))


def test_connect_to_ray_restores_sigterm_handler(monkeypatch):
    expected = signal.getsignal(signal.SIGTERM)
    mock_ray(monkeypatch, lambda *_, **__: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    connect_to_ray("auto")
    assert signal.getsignal(signal.SIGTERM) == expected


def test_connect_to_ray_exits_with_143_on_sigterm_during_startup(monkeypatch):
    mock_ray(monkeypatch, lambda *_, **__: sys.exit(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        connect_to_ray("auto")
