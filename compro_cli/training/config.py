"""The configuration of a training run, resolved from a preset, the method, `--init` and `--set`, in that order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from compro_cli.errors import ComproError
from compro_cli.formats.manifests import (
    LENGTH_LEVELS,
    CheckpointManifest,
    FrozenModel,
    LengthLevels,
    ModelConfig,
    ModelSize,
    format_validation_error,
)
from compro_cli.signals.regions import RegionSignal
from compro_cli.signals.registry import SIGNALS
from compro_cli.training.history import TrainingHistory

Config = TypeVar("Config", bound=FrozenModel)
UnitFloat = Annotated[float, Field(ge=0, le=1)]

# Stored keys that are not `--set` keys, because they have their own option or are derived.
_RESERVED_KEYS = {"size", "signals", "levels", "seed", "method", "feature_width", "optional_signals"}
# Stored keys whose values may differ from those of the `--init` checkpoint.
_CHANGEABLE_KEYS = {"size", "gate", "sorter"}


class MethodName(StrEnum):
    SUPERVISED = "references"
    DISTILLATION = "imitate"
    REINFORCE = "reinforce"


class TrainingConfig(FrozenModel):
    """Training hyperparameters. Each alias is the field's key in checkpoint.json and in `--set`."""

    method: Annotated[MethodName, Field(alias="method")] = MethodName.SUPERVISED
    seed: Annotated[NonNegativeInt, Field(alias="seed")]
    epoch_count: Annotated[NonNegativeInt, Field(alias="epochs")]
    max_train_rows: Annotated[NonNegativeInt, Field(alias="rows")] = 0  # Per epoch. 0 is no limit.
    max_validation_rows: Annotated[NonNegativeInt, Field(alias="val_rows")] = 0  # 0 is no limit.
    batch_size: Annotated[PositiveInt, Field(alias="batch_size")]
    # The rows of this many consecutive batches are sorted by length, which reduces padding.
    batches_per_bucket: Annotated[PositiveInt, Field(alias="bucket")] = 1
    long_caption_weight: Annotated[PositiveInt, Field(alias="long_weight")] = 1  # Its default sampling weight.
    learning_rate: Annotated[PositiveFloat, Field(alias="learning_rate")]
    head_learning_rate: Annotated[PositiveFloat, Field(alias="head_learning_rate")] = 2e-3  # For the gate and sorter.
    sorter_epoch_count: Annotated[NonNegativeInt, Field(alias="sorter_epochs")] = 4
    learning_rate_schedule: Annotated[Literal["constant", "warm-decay", "warm-hold-decay"], Field(alias="schedule")]
    adam_beta2: Annotated[float, Field(alias="beta2", ge=0, lt=1)] = 0.999
    weight_decay: Annotated[NonNegativeFloat, Field(alias="weight_decay")]
    dropout: Annotated[UnitFloat, Field(alias="dropout")]
    # The output vocabulary is either the tokens of the training captions or all of GPT-2's.
    vocabulary_scope: Annotated[Literal["captions", "full"], Field(alias="vocabulary")]
    # A softmax over all of GPT-2's tokens lets a name have tokens outside the output vocabulary.
    use_full_softmax: Annotated[bool, Field(alias="full_softmax")] = False
    checkpoint_dtype: Annotated[Literal["float16", "float32"], Field(alias="storage")]
    use_int8: Annotated[bool, Field(alias="int8")] = False  # For GPT-2, on devices where int8 is faster.

    # The probability per example of each augmentation. See augmentation.py.
    drop_regions_probability: Annotated[UnitFloat, Field(alias="drop_regions")] = 0
    drop_structure_probability: Annotated[UnitFloat, Field(alias="drop_structure")] = 0  # Per structure signal.
    drop_tense_probability: Annotated[UnitFloat, Field(alias="drop_tense")] = 0  # Replaces the above for the tense.
    hide_boxes_probability: Annotated[UnitFloat, Field(alias="hide_boxes")] = 0
    drop_geometry_probability: Annotated[UnitFloat, Field(alias="drop_geometry")] = 0
    fronting_probability: Annotated[UnitFloat, Field(alias="fronted")] = 0
    fragment_probability: Annotated[UnitFloat, Field(alias="fragments")] = 0
    past_tense_probability: Annotated[UnitFloat, Field(alias="past")] = 0
    truncation_probability: Annotated[UnitFloat, Field(alias="truncated")] = 0
    subset_probability: Annotated[UnitFloat, Field(alias="subsets")] = 0
    name_probability: Annotated[UnitFloat, Field(alias="named")] = 0
    substitution_probability: Annotated[UnitFloat, Field(alias="substituted")] = 0  # Per example that has names.
    drop_location_probability: Annotated[UnitFloat, Field(alias="drop_location")] = 0  # Per named set.
    detection_probability: Annotated[UnitFloat, Field(alias="detected")] = 0
    drop_detections_probability: Annotated[UnitFloat, Field(alias="drop_detections")] = 0  # If boxes are hidden.

    # The limits of a training request. 0 is no limit.
    max_set_count: Annotated[NonNegativeInt, Field(alias="max_sets")] = 0
    max_set_size: Annotated[NonNegativeInt, Field(alias="max_set_size")] = 0
    max_region_count: Annotated[NonNegativeInt, Field(alias="max_regions")] = 0

    phrase_loss_weight: Annotated[NonNegativeFloat, Field(alias="phrase_loss")] = 0
    gate_loss_weight: Annotated[NonNegativeFloat, Field(alias="gate_loss")] = 0.2
    # The saved weights are interpolated this far toward those from which the run started.
    initial_weight_fraction: Annotated[UnitFloat, Field(alias="blend")] = 0

    # Distillation: the weight of the teacher's token probabilities. The tokens of its caption have the remainder.
    soft_target_weight: Annotated[UnitFloat, Field(alias="soft_share")] = 0.75

    # REINFORCE.
    sample_count: Annotated[int, Field(alias="samples", ge=2, le=32)] = 5  # Captions per row.
    temperature: Annotated[PositiveFloat, Field(alias="temperature")] = 0.8
    nw_reward_weight: Annotated[NonNegativeFloat, Field(alias="nw_reward")] = 2
    compliance_reward_weight: Annotated[NonNegativeFloat, Field(alias="compliance_reward")] = 0  # Per structure signal.
    # The weight of the supervised loss, which is the only loss that trains the gate.
    reference_loss_weight: Annotated[NonNegativeFloat, Field(alias="reference_loss")] = 0


@dataclass(frozen=True, slots=True)
class TrainingOverrides:
    """The options of `compro train`. None selects the value of the `--init` checkpoint, or else the default."""

    preset: str | None = None
    size: ModelSize | None = None
    signals: tuple[str, ...] | None = None
    length_levels: LengthLevels | None = None
    seed: int = 0
    settings: Mapping[str, object] = field(default_factory=dict)  # {`--set` key: value}
    method: MethodName = MethodName.SUPERVISED


@dataclass(frozen=True, slots=True)
class RunConfig:
    preset: str
    model: ModelConfig
    training: TrainingConfig


def resolve_run_config(
    overrides: TrainingOverrides, feature_dim: int, init_manifest: CheckpointManifest | None = None
) -> RunConfig:
    """Return the validated configuration for `overrides` and for features of `feature_dim` channels.

    `init_manifest` is that of the `--init` checkpoint. Raise ComproError if the options are invalid or inconsistent.
    """
    init_config = init_manifest.config if init_manifest else None
    config = _build_preset(overrides, feature_dim, init_manifest)
    config = _apply_method_defaults(config, overrides.method)
    if init_config:
        config = _apply_init_config(config, init_config)
    config = _apply_settings(config, overrides.settings)
    _validate_run_config(config, init_config)
    return config


def validate_teacher_config(teacher_config: ModelConfig, student_config: ModelConfig) -> None:
    """Raise ComproError unless the teacher accepts the student's requests and interprets them identically."""
    if set(teacher_config.signals) != set(student_config.signals):
        raise ComproError(
            f"--teacher has signals {list(teacher_config.signals)}; "
            f"expected those of --init, {list(student_config.signals)}"
        )
    # A level index must denote the same word range in both models.
    if teacher_config.length_levels != student_config.length_levels:
        raise ComproError(
            f"--teacher has length levels ({teacher_config.length_levels}); "
            f"expected those of --init ({student_config.length_levels})"
        )
    if student_config.optional_signals and not teacher_config.optional_signals:
        raise ComproError("--teacher requires every signal on every row, but the signals of --init are optional")


def replace_fields(config: Config, /, **changes: object) -> Config:
    """Return a copy of `config` with `changes`. Unlike `model_copy`, this rejects unknown fields and invalid values."""
    return config.model_validate(dict(config) | changes)


def _build_preset(
    overrides: TrainingOverrides, feature_dim: int, init_manifest: CheckpointManifest | None
) -> RunConfig:
    """Return the selected preset for the selected size, signals and length levels."""
    if init_manifest:
        preset = overrides.preset or TrainingHistory.read_preset(init_manifest)
        default_size = init_manifest.config.size
        default_signals = init_manifest.config.signals
        default_levels = init_manifest.config.length_levels
    else:
        preset = overrides.preset or "compact"
        default_size = ModelSize.BASE
        default_signals = tuple(SIGNALS)
        default_levels = LENGTH_LEVELS["flickr"]
    build_preset = {"compact": _build_compact_preset, "paper": _build_paper_preset}[preset]
    return build_preset(
        size=overrides.size or default_size,
        signals=default_signals if overrides.signals is None else overrides.signals,
        length_levels=overrides.length_levels or default_levels,
        feature_dim=feature_dim,
        seed=overrides.seed,
    )


def _build_compact_preset(
    size: ModelSize, signals: tuple[str, ...], length_levels: LengthLevels, feature_dim: int, seed: int
) -> RunConfig:
    model_config = ModelConfig(
        size=size,
        signals=signals,
        optional_signals=False,
        length_levels=length_levels,
        feature_dim=feature_dim,
        standardize_features=True,
        use_geometry=True,
        hidden_size=512,
        region_hidden_size=768,
        layer_count=3,
        head_count=8,
        content_prompt_length=4,
        structure_prompt_length=4,
        lead_prompt_length=2,
        attention_mask_type="full",
        use_segment_embeddings=True,
        has_gate=RegionSignal.name in signals,
        has_sorter=RegionSignal.name in signals,
        use_name_tokens=RegionSignal.name in signals,
        max_length_bound=26,
    )
    training_config = TrainingConfig(
        seed=seed,
        epoch_count=8,
        batch_size=32,  # scaling.py fits this, the learning rate and the epochs to the device and the data.
        batches_per_bucket=6,
        long_caption_weight=2,
        learning_rate=1e-3,
        learning_rate_schedule="warm-hold-decay",
        adam_beta2=0.98,
        weight_decay=0.05,
        dropout=0.05,
        vocabulary_scope="captions",
        use_full_softmax=True,
        checkpoint_dtype="float16",
        use_int8=True,
        drop_regions_probability=0.3,
        drop_structure_probability=0.35,
        drop_tense_probability=0.55,
        hide_boxes_probability=0.85,
        drop_geometry_probability=0.03,
        fronting_probability=0.09,
        fragment_probability=0.03,
        past_tense_probability=0.2,
        truncation_probability=0.08,
        subset_probability=0.3,
        name_probability=0.45,
        substitution_probability=0.12,
        drop_location_probability=0.12,
        detection_probability=0.5,
        drop_detections_probability=0.12,
        max_set_count=8,
        max_set_size=4,
        max_region_count=28,
        phrase_loss_weight=0.15,
    )
    return RunConfig("compact", model_config, training_config)


def _build_paper_preset(
    size: ModelSize, signals: tuple[str, ...], length_levels: LengthLevels, feature_dim: int, seed: int
) -> RunConfig:
    model_config = ModelConfig(
        size=size,
        signals=signals,
        optional_signals=False,
        length_levels=length_levels,
        feature_dim=feature_dim,
        standardize_features=False,
        use_geometry=False,
        hidden_size=size.hidden_size,
        region_hidden_size=size.hidden_size // 2,
        layer_count=8,
        head_count=8,
        content_prompt_length=10 if RegionSignal.name in signals else 40,
        structure_prompt_length=40,
        lead_prompt_length=0,
        attention_mask_type="full",
        use_segment_embeddings=False,
    )
    training_config = TrainingConfig(
        seed=seed,
        epoch_count=10,
        batch_size=40,
        learning_rate=2e-5,
        learning_rate_schedule="constant",
        weight_decay=0,
        dropout=0,
        vocabulary_scope="full",
        checkpoint_dtype="float32",
    )
    return RunConfig("paper", model_config, training_config)


def _apply_method_defaults(config: RunConfig, method: MethodName) -> RunConfig:
    """Set `method`, and the hyperparameters in which it differs from supervised training with the same preset."""
    training_config = replace_fields(config.training, method=method)
    if method is not MethodName.SUPERVISED:
        # The engine generates these methods' captions from the output vocabulary, which lacks most substituted names.
        training_config = replace_fields(training_config, use_full_softmax=False, substitution_probability=0)
    match config.preset, method:
        case "compact", MethodName.DISTILLATION:
            training_config = replace_fields(
                training_config, epoch_count=1, batch_size=8, learning_rate=3e-4, dropout=0, sorter_epoch_count=0
            )
        case "compact", MethodName.REINFORCE:
            training_config = replace_fields(
                training_config,
                epoch_count=1,
                batch_size=16,
                learning_rate=1.5e-4,
                head_learning_rate=5e-4,
                drop_regions_probability=0.1,
                drop_structure_probability=0.5,
                drop_tense_probability=0.5,
                compliance_reward_weight=1,
                reference_loss_weight=0.15,
                initial_weight_fraction=0.4,
            )
        case "paper", MethodName.REINFORCE:
            training_config = replace_fields(training_config, epoch_count=1)
    return replace(config, training=training_config)


def _apply_init_config(config: RunConfig, init_config: ModelConfig) -> RunConfig:
    """Replace the preset's architecture with `init_config`, and request every head that either of them has."""
    model_config = replace_fields(
        init_config,
        size=config.model.size,
        signals=config.model.signals,
        length_levels=config.model.length_levels,
        feature_dim=config.model.feature_dim,
        has_gate=config.model.has_gate or init_config.has_gate,
        has_sorter=config.model.has_sorter or init_config.has_sorter,
    )
    use_full_softmax = config.training.use_full_softmax and init_config.use_name_tokens
    return replace(
        config, model=model_config, training=replace_fields(config.training, use_full_softmax=use_full_softmax)
    )


def _apply_settings(config: RunConfig, settings: Mapping[str, object]) -> RunConfig:
    """Apply the `--set` values in `settings`, and derive `optional_signals` from the result."""
    model_values = config.model.model_dump()
    training_values = config.training.model_dump()
    valid_keys = sorted({*model_values, *training_values} - _RESERVED_KEYS)
    if "drop_structure" in settings:
        settings = {"drop_tense": settings["drop_structure"], **settings}
    for key, value in settings.items():
        if key not in valid_keys:
            raise ComproError(f"--set has no key {key!r}; expected one of {', '.join(valid_keys)}")
        values = model_values if key in model_values else training_values
        values[key] = value
    try:
        training_config = TrainingConfig.model_validate(training_values)
        model_config = ModelConfig.model_validate(model_values)
    except ValidationError as error:
        raise ComproError(f"--set {format_validation_error(error)}") from error
    if (
        training_config.drop_regions_probability
        or training_config.drop_structure_probability
        or training_config.drop_tense_probability
    ):
        model_config = replace_fields(model_config, optional_signals=True)
    return replace(config, model=model_config, training=training_config)


def _validate_run_config(config: RunConfig, init_config: ModelConfig | None) -> None:
    method = config.training.method
    if config.model.hidden_size % config.model.head_count:
        raise ComproError(
            f"--set width is {config.model.hidden_size}; expected a multiple of heads, {config.model.head_count}"
        )
    if init_config:
        _validate_init_config(init_config, config.model, method)
    elif method is not MethodName.SUPERVISED:
        raise ComproError(f"--{method} requires --init, the trained model to start from")
    has_new_sorter = config.model.has_sorter and not (init_config and init_config.has_sorter)
    # Distillation omits a new sorter instead; see `setup.select_trainable_heads`.
    if has_new_sorter and config.training.sorter_epoch_count == 0 and method is not MethodName.DISTILLATION:
        raise ComproError("--set sorter_epochs=0 would leave the sorter untrained; add --set sorter=false")


def _validate_init_config(init_config: ModelConfig, model_config: ModelConfig, method: MethodName) -> None:
    """Raise ComproError unless the weights of a model with `init_config` can initialize one with `model_config`."""
    model_values = model_config.model_dump()
    for key, init_value in init_config.model_dump().items():
        if key not in _CHANGEABLE_KEYS and model_values[key] != init_value:
            raise ComproError(f"--init has {key} {init_value}, which cannot be changed to {model_values[key]}")
    size = model_config.size
    if size == init_config.size:
        return
    if method is MethodName.REINFORCE:
        raise ComproError(
            f"--reinforce cannot change the size from {init_config.size} to {size}; "
            f"first train a {size} model without it"
        )
    if model_config.hidden_size == size.hidden_size:
        raise ComproError(
            f"--init has width {model_config.hidden_size}, equal to that of GPT-2 {size}, "
            f"so --size {size} would have no output projection to map its prompts"
        )
