import re

import pytest

from compro_cli.errors import ComproError
from compro_cli.formats.manifests import LENGTH_LEVELS, ModelSize
from compro_cli.training.config import (
    MethodName,
    TrainingOverrides,
    replace_fields,
    resolve_run_config,
    validate_teacher_config,
)
from compro_cli.training.scaling import Workload, scale_training_config
from tests.training.runs import FEATURE_DIM


def test_set_accepts_exactly_the_documented_keys(pytestconfig):
    lines = (pytestconfig.rootpath / "docs/training.md").read_text().partition("## Settings")[2].splitlines()
    keys = [key for line in lines if line.startswith("| `") for key in re.findall(r"`(\w+)`", line.split("|")[1])]
    with pytest.raises(ComproError) as error:
        resolve_run_config(TrainingOverrides(settings={"speed": 1}), FEATURE_DIM)
    assert str(error.value) == f"--set has no key 'speed'; expected one of {', '.join(sorted(keys))}"


def test_compact_preset_has_the_architecture_of_the_starters(starter_checkpoint):
    assert resolve_run_config(TrainingOverrides(), FEATURE_DIM).model == starter_checkpoint.manifest.config


@pytest.mark.parametrize(
    ("example_count", "cuda_gibibytes", "has_init", "settings", "expected"),
    [
        (500_000, 80, False, {}, (448, 1.2e-3, 8, 4)),
        (500_000, 12, False, {}, (112, 6e-4, 8, 4)),
        (500_000, None, True, {}, (32, 3.2e-4, 3, 4)),
        (450, 80, True, {}, (16, 2.3e-4, 4, 0)),
        (450, 80, True, {"batch_size": 112, "epochs": 1, "sorter_epochs": 2}, (112, 6e-4, 1, 2)),
    ],
)
def test_scale_training_config(starter_checkpoint, example_count, cuda_gibibytes, has_init, settings, expected):
    init_manifest = starter_checkpoint.manifest if has_init else None
    config = resolve_run_config(TrainingOverrides(settings=settings), FEATURE_DIM, init_manifest)
    workload = Workload(example_count, cuda_gibibytes and cuda_gibibytes << 30, init_manifest and init_manifest.config)
    training = scale_training_config(config, workload, settings).training
    assert (training.batch_size, training.learning_rate, training.epoch_count, training.sorter_epoch_count) == expected


def test_resolve_run_config_applies_preset_method_init_and_settings_in_order(starter_checkpoint):
    init_config = replace_fields(starter_checkpoint.manifest.config, layer_count=5)
    init_manifest = replace_fields(starter_checkpoint.manifest, config=init_config)
    overrides = TrainingOverrides(method=MethodName.REINFORCE, settings={"blend": "0.1", "gate": "false"})
    config = resolve_run_config(overrides, FEATURE_DIM, init_manifest)
    assert config.training.weight_decay == 0.05
    assert config.training.batch_size == 16
    assert config.training.initial_weight_fraction == 0.1
    assert config.model == replace_fields(init_config, has_gate=False)


def test_resolve_run_config_inherits_preset_of_init(starter_checkpoint):
    model_config = resolve_run_config(TrainingOverrides("paper", signals=("length",)), FEATURE_DIM).model
    manifest = replace_fields(starter_checkpoint.manifest, config=model_config, training_history={"preset": "paper"})
    config = resolve_run_config(TrainingOverrides(), FEATURE_DIM, manifest)
    assert (config.preset, config.model, config.training.learning_rate) == ("paper", model_config, 2e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (TrainingOverrides(settings={"layer_count": "1"}), "no key 'layer_count'"),
        (TrainingOverrides(settings={"layers": "0"}), "--set layers"),
        (TrainingOverrides(settings={"soft_share": "2"}), "--set soft_share"),
        (TrainingOverrides(settings={"heads": "5"}), "multiple of heads, 5"),
        (TrainingOverrides(settings={"sorter_epochs": "0"}), "sorter untrained"),
        (TrainingOverrides(method=MethodName.DISTILLATION), "--imitate requires --init"),
    ],
)
def test_resolve_run_config_rejects_invalid_overrides(overrides, message):
    with pytest.raises(ComproError, match=message):
        resolve_run_config(overrides, FEATURE_DIM)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (TrainingOverrides(method=MethodName.REINFORCE, size=ModelSize.LARGE), "cannot change the size"),
        (TrainingOverrides(settings={"layers": 5}), "--init has layers 3"),
        (TrainingOverrides(signals=("length",)), "--init has signals"),
    ],
)
def test_resolve_run_config_rejects_overrides_incompatible_with_init(starter_checkpoint, overrides, message):
    with pytest.raises(ComproError, match=message):
        resolve_run_config(overrides, FEATURE_DIM, starter_checkpoint.manifest)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"signals": ("length",)}, "--teacher has signals"),
        ({"length_levels": LENGTH_LEVELS["coco"]}, "--teacher has length levels"),
        ({"optional_signals": False}, "--teacher requires every signal"),
    ],
)
def test_validate_teacher_config_rejects_incompatible_teacher(starter_checkpoint, changes, message):
    student_config = starter_checkpoint.manifest.config
    with pytest.raises(ComproError, match=message):
        validate_teacher_config(replace_fields(student_config, **changes), student_config)
