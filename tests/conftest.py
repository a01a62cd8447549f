"""Shared fixtures. Those that need torch import it themselves, so that other tests start quickly."""

import os
from functools import partial

import huggingface_hub.constants
import hypothesis
import pytest

from compro_cli import bundle_cache
from compro_cli.assets import DEMO
from compro_cli.devices import has_nvidia_driver
from compro_cli.features.store import FeatureStore
from compro_cli.formats.manifests import Precision

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


def pytest_xdist_setupnodes():
    os.environ["OMP_NUM_THREADS"] = "1"  # The test processes would otherwise oversubscribe the cores.


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """A temporary directory that all test processes share."""
    directory = tmp_path_factory.getbasetemp()
    return directory if worker_id == "master" else directory.parent


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(shared_directory):
    """Redirect compro's cache to a new directory. Downloaded models stay in the user's Hugging Face cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(shared_directory / "cache"))
        yield


def export_starter():
    """Return the directory of the base starter's cached bundle, with the default precision of each device."""
    bundle = bundle_cache.load_bundle("base")
    bundle.require_precision(Precision.FP32)
    if has_nvidia_driver():
        bundle.require_precision(Precision.FP16)
    return bundle.directory


def truncate_gpt2(monkeypatch, shared_directory):
    """Load only the first layer of GPT-2 in this process, and give its bundles a separate cache."""
    from transformers import GPT2Model

    monkeypatch.setattr(GPT2Model, "from_pretrained", partial(GPT2Model.from_pretrained, n_layer=1))
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_directory / "one-layer-cache"))


@pytest.fixture
def one_layer_gpt2(monkeypatch, shared_directory):
    """Training and export use a one-layer GPT-2, for tests whose subject is not caption quality."""
    truncate_gpt2(monkeypatch, shared_directory)


@pytest.fixture(scope="session")
def one_layer_bundle(shared_directory):
    """The directory of the base starter, exported with a one-layer GPT-2. It is fast, and its captions are poor."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        truncate_gpt2(monkeypatch, shared_directory)
        return export_starter()


@pytest.fixture(scope="session")
def starter_bundle():
    """The directory of the exported base starter. Tests that use it are slow."""
    return export_starter()


@pytest.fixture(scope="session")
def starter_checkpoint():
    from compro_cli.models.checkpoint import Checkpoint

    return Checkpoint.load(bundle_cache.resolve_checkpoint("base"))


@pytest.fixture(scope="session")
def demo_image_directory(tmp_path_factory):
    """The images from which the demo's features were extracted."""
    from tests.make_assets import copy_demo_images

    return copy_demo_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def demo_images():
    """{image id: ImageFeatures} of the demo."""
    with FeatureStore(DEMO / "feats.h5") as features:
        return {image_id: features.read_image(image_id) for image_id in features.image_ids}
