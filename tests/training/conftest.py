import pytest
import torch

from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import ModelSize
from compro_cli.models.gpt2 import load_gpt2, load_tokenizer
from compro_cli.signals.registry import create_structure_signals
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.training.batches import BatchBuilder
from compro_cli.training.config import MethodName, TrainingOverrides, resolve_run_config
from compro_cli.training.dataset import build_request
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.frozen_gpt2 import FrozenGPT2
from tests.training.runs import FEATURE_DIM, FEATURES_PATH, TABLE_PATH, read_dataset


@pytest.fixture(scope="session")
def word_tokenizer():
    return WordTokenizer(load_tokenizer(ModelSize.BASE).backend_tokenizer)


@pytest.fixture(scope="module")
def engine(one_layer_bundle):
    return load_engine(Bundle.load(one_layer_bundle), EngineConfig.from_options("cpu"))


@pytest.fixture
def float32_gpt2(one_layer_gpt2):
    """A one-layer FrozenGPT2 that computes in float32, even on a CPU that has bfloat16."""
    return FrozenGPT2(load_gpt2(ModelSize.BASE), torch.device("cpu"), torch.float32)


@pytest.fixture(scope="session")
def reinforce_config(starter_checkpoint):
    """The RunConfig of `--init base --reinforce`."""
    return resolve_run_config(TrainingOverrides(method=MethodName.REINFORCE), FEATURE_DIM, starter_checkpoint.manifest)


@pytest.fixture(scope="session")
def dataset_and_matrix(reinforce_config, tmp_path_factory):
    return read_dataset(FEATURES_PATH, TABLE_PATH, reinforce_config.model, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def features(dataset_and_matrix):
    return DeviceFeatures(dataset_and_matrix[1], torch.device("cpu"))


@pytest.fixture(scope="session")
def batch_builder(starter_checkpoint, word_tokenizer):
    """The base starter's, with a softmax over its vocabulary."""
    return BatchBuilder(starter_checkpoint.manifest.config, word_tokenizer, starter_checkpoint.vocabulary.tolist())


@pytest.fixture(scope="session")
def batch(reinforce_config, dataset_and_matrix, batch_builder):
    """All examples of the table, in order and without augmentation."""
    examples = dataset_and_matrix[0].examples
    signals = create_structure_signals(reinforce_config.model.length_levels.ranges)
    return batch_builder.build_batch([build_request(example, signals) for example in examples], examples)
