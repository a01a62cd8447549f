"""Construction of what a run trains, and of how it trains: the manifest, heads, network, vocabulary and method."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from compro_cli.bundle_cache import load_bundle
from compro_cli.engine.engine import Engine, load_engine
from compro_cli.engine.params import EngineConfig
from compro_cli.engine.vocabulary import classify_token
from compro_cli.features.statistics import sample_statistics
from compro_cli.features.store import FeatureStore
from compro_cli.formats.manifests import CheckpointManifest, Precision
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import EOS_TOKEN_ID
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.parallel import WorkerPool
from compro_cli.progress import log
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.training.batches import BatchBuilder
from compro_cli.training.config import MethodName, RunConfig, TrainingConfig, replace_fields
from compro_cli.training.dataset import CaptionDataset
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.distillation import DistillationMethod, Teacher
from compro_cli.training.frozen_gpt2 import prepare_frozen_gpt2
from compro_cli.training.history import TrainingHistory
from compro_cli.training.losses import CaptionLoss, SupervisedMethod, TrainingMethod
from compro_cli.training.reinforce import ReinforceMethod
from compro_cli.training.rewards import RewardFunction
from compro_cli.training.rewrites import iterate_caption_variants
from compro_cli.training.transfer import transfer_weights_

_STATISTICS_IMAGE_COUNT = 2000


@dataclass(frozen=True, slots=True)
class SourceModel:
    """The model that `--init` or `--teacher` names."""

    name: str  # A starter's size, or a checkpoint directory.
    checkpoint: Checkpoint


@dataclass(frozen=True, slots=True)
class TrainingSetup:
    config: RunConfig
    feature_store: FeatureStore
    init: SourceModel | None
    teacher: SourceModel | None  # Only from `--teacher`. Without it, distillation uses `init`.


def select_trainable_heads(setup: TrainingSetup, dataset: CaptionDataset) -> TrainingSetup:
    """Return `setup` without each requested head that is neither inherited from `--init` nor trainable in this run.

    Such a head would make random predictions.
    """
    model_config = setup.config.model
    init_config = setup.init.checkpoint.manifest.config if setup.init else None
    # The gate reads GPT-2's hidden states, so a change of size invalidates it.
    inherits_gate = init_config and init_config.has_gate and init_config.size == model_config.size
    inherits_sorter = init_config and init_config.has_sorter
    if setup.config.training.method is MethodName.DISTILLATION:
        can_train_gate = _get_generating_model(setup).checkpoint.manifest.config.has_gate
        gate_reason = "the teacher has none"
        can_train_sorter = False
        sorter_reason = "--init has none"
    else:
        can_train_gate = any(example.phrases for example in dataset.examples)
        gate_reason = "no row has spans"
        can_train_sorter = any(len(example.region_sets) > 1 for example in dataset.examples)
        sorter_reason = "no row has two or more region sets"

    if model_config.has_gate and not (inherits_gate or can_train_gate):
        log.warning("the model will have no gate, because %s", gate_reason)
        model_config = replace_fields(model_config, has_gate=False)
    if model_config.has_sorter and not (inherits_sorter or can_train_sorter):
        log.warning("the model will have no sorter, because %s", sorter_reason)
        model_config = replace_fields(model_config, has_sorter=False)
    return replace(setup, config=replace(setup.config, model=model_config))


def warn_about_unsupported_characters(dataset: CaptionDataset) -> None:
    """Log the characters of the references that the engine never generates, if there are any."""
    characters = {character for example in dataset.examples for character in example.caption} - set(" '")
    unsupported_characters = sorted(character for character in characters if not classify_token(character))
    if unsupported_characters:
        log.warning(
            "the references contain %s, which the search never generates; `caption --prefix` accepts any text",
            " ".join(unsupported_characters),
        )


def build_initial_checkpoint(setup: TrainingSetup, dataset: CaptionDataset, tokenizer: WordTokenizer) -> Checkpoint:
    """Return the checkpoint from which training on `dataset` starts, on the CPU."""
    network = _build_network(setup, dataset.image_ids)
    return Checkpoint(_build_manifest(setup), network, _build_vocabulary(setup, dataset, tokenizer))


def build_zero_epoch_checkpoint(setup: TrainingSetup) -> Checkpoint:
    """Return the result of `--epochs 0`, which reads no table."""
    network = _build_network(setup, setup.feature_store.image_ids)
    vocabulary = setup.init.checkpoint.vocabulary if setup.init else _build_full_vocabulary()
    return Checkpoint(_build_manifest(setup), network, vocabulary)


def select_softmax_tokens(checkpoint: Checkpoint, training_config: TrainingConfig) -> Tensor:
    """Return the sorted GPT-2 token ids over which the losses normalize."""
    return _build_full_vocabulary() if training_config.use_full_softmax else checkpoint.vocabulary


@contextmanager
def open_training_method(
    setup: TrainingSetup,
    checkpoint: Checkpoint,
    dataset: CaptionDataset,
    tokenizer: WordTokenizer,
    features: DeviceFeatures,
    worker_count: int,
) -> Iterator[TrainingMethod]:
    """Yield the method that trains `checkpoint`, whose network is on the device of `features`."""
    device = features.device
    model_config = setup.config.model
    training_config = setup.config.training
    gpt2 = prepare_frozen_gpt2(model_config.size, device, training_config.use_int8)
    softmax_token_ids = select_softmax_tokens(checkpoint, training_config)
    caption_loss = CaptionLoss(checkpoint.network, softmax_token_ids, gpt2, features)
    batch_builder = BatchBuilder(model_config, tokenizer, softmax_token_ids.tolist())
    match training_config.method:
        case MethodName.SUPERVISED:
            yield SupervisedMethod(caption_loss, training_config)
        case MethodName.DISTILLATION:
            teacher = _build_teacher(setup, softmax_token_ids, tokenizer, features)
            yield DistillationMethod(caption_loss, training_config, teacher, batch_builder)
        case MethodName.REINFORCE:
            engine = _load_fastest_engine(_get_generating_model(setup), device)
            corpus = [example.caption for example in dataset.examples]
            create_reward_function = partial(RewardFunction, model_config, training_config, corpus)
            with WorkerPool(worker_count, create_reward_function) as reward_pool:
                yield ReinforceMethod(caption_loss, training_config, batch_builder, engine, reward_pool)


def _build_manifest(setup: TrainingSetup) -> CheckpointManifest:
    config = setup.config
    init_manifest = setup.init.checkpoint.manifest if setup.init else None
    teacher_manifest = setup.teacher.checkpoint.manifest if setup.teacher else None
    history = TrainingHistory(config.preset, config.training.model_dump(mode="json"), init_manifest, teacher_manifest)
    return CheckpointManifest(
        trained=bool(init_manifest and init_manifest.trained and init_manifest.config == config.model),
        config=config.model,
        extractor=setup.feature_store.extractor or (init_manifest.extractor if init_manifest else None),
        training_history=history.to_dict(),
        validation_losses=[],
    )


def _build_network(setup: TrainingSetup, image_ids: list[str]) -> PromptNetwork:
    """Return a network with the weights of `--init`, or with random weights and the statistics of `image_ids`."""
    torch.manual_seed(setup.config.training.seed)
    network = PromptNetwork(setup.config.model, setup.config.training.dropout)
    if setup.init:
        transfer_weights_(network, setup.init.checkpoint)
    else:
        statistics = sample_statistics(setup.feature_store, image_ids, _STATISTICS_IMAGE_COUNT)
        network.feature_mean = torch.from_numpy(statistics.mean)
        network.feature_std = torch.from_numpy(statistics.std)
    return network


def _build_vocabulary(setup: TrainingSetup, dataset: CaptionDataset, tokenizer: WordTokenizer) -> Tensor:
    """Return the sorted GPT-2 token ids that the model may generate."""
    training_config = setup.config.training
    if setup.init and training_config.method is not MethodName.SUPERVISED:
        return setup.init.checkpoint.vocabulary
    if training_config.vocabulary_scope == "full":
        return _build_full_vocabulary()
    captions = (caption for example in dataset.examples for caption in iterate_caption_variants(example))
    words = {word for caption in captions for word in caption.split()}
    token_ids = {token_id for word in words for token_id in tokenizer.encode_words(word)}
    token_ids.update(setup.init.checkpoint.vocabulary.tolist() if setup.init else [EOS_TOKEN_ID])
    return torch.tensor(sorted(token_ids))


def _build_full_vocabulary() -> Tensor:
    return torch.arange(EOS_TOKEN_ID + 1)


def _build_teacher(
    setup: TrainingSetup, student_token_ids: Tensor, tokenizer: WordTokenizer, features: DeviceFeatures
) -> Teacher:
    device = features.device
    model = _get_generating_model(setup)
    engine = _load_fastest_engine(model, device)
    gpt2 = prepare_frozen_gpt2(model.checkpoint.manifest.config.size, device, setup.config.training.use_int8)
    model.checkpoint.network.to(device)
    return Teacher(model.checkpoint, engine, gpt2, features, student_token_ids, tokenizer)


def _get_generating_model(setup: TrainingSetup) -> SourceModel:
    """Return the model whose engine generates the captions of distillation or REINFORCE."""
    model = setup.teacher or setup.init
    assert model is not None  # `resolve_run_config` requires --init for both methods.
    return model


def _load_fastest_engine(model: SourceModel, device: torch.device) -> Engine:
    precision = Precision.INT8 if device.type == "cpu" else Precision.FP16
    return load_engine(load_bundle(model.name), EngineConfig.from_options(str(device), precision))
