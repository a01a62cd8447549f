import pytest
from filelock import FileLock

from compro_cli.extraction.cache import extract_cached_features
from compro_cli.extraction.graph_cache import list_graph_directories
from compro_cli.extraction.image_sets import find_images
from compro_cli.storage.cache_directory import get_cache_directory
from compro_cli.tables.image_ids import Shard
from tests.cli import run_cli
from tests.stub_extraction import install_stub_extractor, write_images


@pytest.fixture
def extract_images(monkeypatch, tmp_path, demo_images):
    install_stub_extractor(monkeypatch, tmp_path / "cache", demo_images)
    (path,) = write_images(tmp_path, "a.png")
    return lambda: extract_cached_features(find_images(path), None, Shard(), "cpu")


def run_cache(*options):
    """Return {entry name: status}."""
    lines = run_cli("cache", *options).stdout.splitlines()
    return {line.split()[-1]: " ".join(line.split()[2:-1]) for line in lines}


def test_prune_deletes_only_stale_entries(extract_images, one_layer_bundle):
    root = get_cache_directory()
    feature_directory = extract_images().path.parents[1]
    usable_names = [one_layer_bundle.name, list_graph_directories()[0].relative_to(root).as_posix()]
    stale_names = ["base-0123456789abcdef-1", "photos/1f2e", "vision/detr-old"]
    for name in usable_names + stale_names:
        write_images(root / name, "file")
        (root / f"{name}.lock").touch()
    usable = dict.fromkeys([*usable_names, f"photos/{feature_directory.name}"], "usable")

    assert run_cache() == usable | dict.fromkeys(stale_names, "stale")
    assert run_cache("--prune") == usable | dict.fromkeys(stale_names, "deleted")
    assert run_cache() == usable


def test_clear_keeps_locked_entries_and_symlink_targets(extract_images, tmp_path):
    root = get_cache_directory()
    features = extract_images()
    (target_path,) = write_images(tmp_path, "target/file")
    (root / "link").symlink_to(target_path.parent)
    (root / "bundle.partial").mkdir()
    with FileLock(root / "bundle.lock"):
        assert list(run_cache("--clear").values()) == ["in use", "deleted", "in use"]
    assert features.path.exists()
    del features
    assert set(run_cache("--clear").values()) == {"deleted"}
    assert run_cache() == {}
    assert target_path.exists()
