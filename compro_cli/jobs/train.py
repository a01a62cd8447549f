"""The `train` job: trains a checkpoint on region features and reference captions."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from compro_cli.bundle_cache import resolve_checkpoint
from compro_cli.devices import get_default_worker_count
from compro_cli.errors import ComproError
from compro_cli.features.statistics import SIGNATURE_IMAGE_COUNT, FeatureSignature, sample_statistics
from compro_cli.features.store import FeatureSource, FeatureStore
from compro_cli.formats.manifests import CheckpointManifest, hash_checkpoint
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import load_tokenizer
from compro_cli.models.torch_utils import resolve_torch_device
from compro_cli.parallel import WorkerPool
from compro_cli.progress import log
from compro_cli.storage.files import hash_file_metadata, validate_output_directory
from compro_cli.storage.staging import open_staging_directory
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.training.batches import BatchBuilder
from compro_cli.training.collator import TrainingCollator
from compro_cli.training.config import MethodName, TrainingOverrides, resolve_run_config, validate_teacher_config
from compro_cli.training.dataset import CaptionDataset
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.feature_file import FeatureFile, open_feature_file
from compro_cli.training.name_sampling import NameLexicon
from compro_cli.training.scaling import Workload, scale_training_config
from compro_cli.training.setup import (
    SourceModel,
    TrainingSetup,
    build_initial_checkpoint,
    build_zero_epoch_checkpoint,
    open_training_method,
    select_softmax_tokens,
    select_trainable_heads,
    warn_about_unsupported_characters,
)
from compro_cli.training.trainer import Trainer

_MAX_WORKER_COUNT = 14
_MIN_ROWS_PER_WORKER = 500


@dataclass(frozen=True, slots=True)
class TrainJob:
    feature_source: FeatureSource
    train_path: Path
    validation_path: Path | None  # None holds out some images of `train_path`.
    output_directory: Path
    overrides: TrainingOverrides
    device: str = "auto"
    overwrite: bool = False
    init_model: str | None = None  # A starter's size, or a checkpoint directory.
    teacher_model: str | None = None  # The same, for distillation. The default is `init_model`.
    worker_count: int | None = None


def run_train_job(job: TrainJob) -> CheckpointManifest:
    """Write the checkpoint that `job` specifies, resuming an interrupted run, and return its manifest."""
    validate_output_directory(job.output_directory, CheckpointManifest.FILE, job.overwrite)
    with FeatureStore(job.feature_source) as feature_store:
        setup = _resolve_setup(job, feature_store)
        if setup.config.training.epoch_count:
            with open_feature_file(feature_store, setup.config.model.feature_dim, job.output_directory) as feature_file:
                _train_checkpoint(job, setup, feature_file)
        else:
            _write_zero_epoch_checkpoint(job, setup)
    return CheckpointManifest.load(job.output_directory)


def _resolve_setup(job: TrainJob, feature_store: FeatureStore) -> TrainingSetup:
    statistics = sample_statistics(feature_store, feature_store.image_ids, SIGNATURE_IMAGE_COUNT)
    signature = FeatureSignature(feature_store.extractor, statistics)
    init = None
    if job.init_model:
        init = _load_source_model(job.init_model, job.output_directory, feature_store, signature)
    config = resolve_run_config(job.overrides, len(statistics.mean), init.checkpoint.manifest if init else None)
    teacher = None
    if job.teacher_model and config.training.method is MethodName.DISTILLATION:
        teacher = _load_source_model(job.teacher_model, job.output_directory, feature_store, signature)
        validate_teacher_config(teacher.checkpoint.manifest.config, config.model)
    return TrainingSetup(config, feature_store, init, teacher)


def _load_source_model(
    model_name: str, output_directory: Path, feature_store: FeatureStore, signature: FeatureSignature
) -> SourceModel:
    """Load `model_name`, which must not be `output_directory` and must have been trained on features of `signature`."""
    directory = resolve_checkpoint(model_name)
    checkpoint = Checkpoint.load(directory)
    if output_directory.exists() and output_directory.samefile(directory):
        raise ComproError(f"--output {output_directory} is also --init or --teacher; choose another output directory")
    mismatch = signature.describe_mismatch(FeatureSignature(checkpoint.manifest.extractor, checkpoint.statistics))
    if mismatch:
        raise ComproError(f"the features in {feature_store.path} {mismatch}; train without {model_name}")
    return SourceModel(model_name, checkpoint)


def _write_zero_epoch_checkpoint(job: TrainJob, setup: TrainingSetup) -> None:
    checkpoint = build_zero_epoch_checkpoint(setup)
    with open_staging_directory(job.output_directory, overwrite=job.overwrite) as staging:
        staging.output_path.mkdir()
        checkpoint.save(staging.output_path, getattr(torch, setup.config.training.checkpoint_dtype))


def _read_datasets(
    job: TrainJob, setup: TrainingSetup, feature_file: FeatureFile
) -> tuple[CaptionDataset, CaptionDataset]:
    """Return the training and the validation dataset."""
    dataset = CaptionDataset.read_table(job.train_path, feature_file, setup.config.model)
    if job.validation_path is None:
        return dataset.split_validation()
    return dataset, CaptionDataset.read_table(job.validation_path, feature_file, setup.config.model)


def _train_checkpoint(job: TrainJob, setup: TrainingSetup, feature_file: FeatureFile) -> None:
    device = resolve_torch_device(job.device)
    uses_cuda = device.type == "cuda"
    train_dataset, validation_dataset = _read_datasets(job, setup, feature_file)
    warn_about_unsupported_characters(train_dataset)
    example_count = len(train_dataset.examples)
    workload = Workload(
        example_count,
        cuda_memory_bytes=torch.cuda.get_device_properties(device).total_memory if uses_cuda else None,
        init_config=setup.init.checkpoint.manifest.config if setup.init else None,
    )
    setup = replace(setup, config=scale_training_config(setup.config, workload, job.overrides.settings))
    setup = select_trainable_heads(setup, train_dataset)
    config = setup.config

    gpt2_tokenizer = load_tokenizer(config.model.size)
    tokenizer = WordTokenizer(gpt2_tokenizer.backend_tokenizer)
    checkpoint = build_initial_checkpoint(setup, train_dataset, tokenizer)
    checkpoint.network.to(device)
    parameter_count = sum(parameter.numel() for parameter in checkpoint.network.parameters())
    log.info(
        "%.1fM parameters, %d examples in batches of %d, on %s",
        parameter_count / 1e6,
        example_count,
        config.training.batch_size,
        device,
    )

    worker_count = job.worker_count
    if worker_count is None:
        worker_count = get_default_worker_count(uses_cuda, example_count, _MIN_ROWS_PER_WORKER, _MAX_WORKER_COUNT)
    batch_builder = BatchBuilder(config.model, tokenizer, select_softmax_tokens(checkpoint, config.training).tolist())
    lexicon = NameLexicon.from_examples(train_dataset.examples, gpt2_tokenizer.get_vocab())
    create_collator = partial(TrainingCollator, config.model, config.training, batch_builder, lexicon)
    features = DeviceFeatures(feature_file.map_matrix(), device)
    fingerprint = _compute_fingerprint(setup, train_dataset, validation_dataset)
    with (
        open_staging_directory(job.output_directory, fingerprint, overwrite=job.overwrite) as staging,
        open_training_method(setup, checkpoint, train_dataset, tokenizer, features, worker_count) as method,
        WorkerPool(worker_count, create_collator) as collator_pool,
    ):
        staging.output_path.mkdir(exist_ok=True)
        trainer = Trainer(
            checkpoint, method, config.training, train_dataset, validation_dataset, features, collator_pool, staging
        )
        trainer.run_training()


def _compute_fingerprint(
    setup: TrainingSetup, train_dataset: CaptionDataset, validation_dataset: CaptionDataset
) -> dict[str, Any]:
    """Return the settings and the input hashes that must be unchanged for a run to resume."""
    return {
        **setup.config.model.model_dump(mode="json"),
        **setup.config.training.model_dump(mode="json"),
        "features": hash_file_metadata(setup.feature_store.file_paths),
        "controls": train_dataset.fingerprint,
        "val": validation_dataset.fingerprint,
        "init": hash_checkpoint(resolve_checkpoint(setup.init.name)) if setup.init else None,
        "teacher": hash_checkpoint(resolve_checkpoint(setup.teacher.name)) if setup.teacher else None,
    }
