"""The `train` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from compro_cli.commands import options
from compro_cli.formats.manifests import LENGTH_LEVELS, ModelSize
from compro_cli.progress import log


def run_train_command(
    features: Annotated[Path, typer.Argument(metavar="FEATS", help="The region features, in HDF5.")],
    controls: Annotated[Path, typer.Argument(help="The training table: a control table with a reference column.")],
    output_directory: Annotated[Path, typer.Option("--output", "-o", help="The checkpoint directory to write.")],
    validation_path: Annotated[
        Path | None,
        typer.Option(
            "--val",
            help="The validation table, whose loss selects the best epoch.",
            show_default="a tenth of the training images, at most 1,000",
        ),
    ] = None,
    preset: Annotated[
        Literal["compact", "paper"] | None,
        typer.Option(
            help="The architecture and hyperparameters. compact supports any subset of its signals; paper is ComPro's.",
            show_default="compact",
        ),
    ] = None,
    size: Annotated[ModelSize | None, typer.Option(help="The size of GPT-2.", show_default="base")] = None,
    signals: Annotated[
        str | None, typer.Option(help="The signals to train with, separated by commas.", show_default="all")
    ] = None,
    levels: options.Levels = None,
    init_model: Annotated[
        str | None,
        typer.Option(
            "--init",
            metavar="SIZE|DIR",
            help="The starter or checkpoint to initialize from. Its preset, size, signals and levels are the defaults.",
        ),
    ] = None,
    reinforce: Annotated[
        bool, typer.Option("--reinforce", help="Fine-tune --init with REINFORCE, to maximize CIDEr-D and NW.")
    ] = False,
    imitate: Annotated[
        bool, typer.Option("--imitate", help="Train by distillation from --teacher, the fastest way to change --size.")
    ] = False,
    teacher_model: Annotated[
        str | None,
        typer.Option(
            "--teacher", metavar="SIZE|DIR", help="The starter or checkpoint to --imitate.", show_default="--init"
        ),
    ] = None,
    epoch_count: Annotated[
        int | None,
        typer.Option(
            "--epochs", min=0, help="The number of epochs. 0 writes an untrained checkpoint.", show_default="by preset"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the initial weights, the row order and dropout.")] = 0,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override one setting of the preset. Repeatable."),
    ] = None,
    ids: options.Ids = None,
    classes: options.Classes = None,
    device: options.Device = "auto",
    worker_count: Annotated[
        int | None,
        typer.Option(
            "--workers",
            min=0,
            help="The number of processes that collate batches and compute rewards.",
            show_default="0 on the CPU, else up to 14",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a prompt network. If it is interrupted, the same command resumes it.

    Example: compro train feats.h5 captions.csv --init base -o checkpoint
    """
    settings = _parse_settings(assignments or [], epoch_count)
    if reinforce and imitate:
        raise typer.BadParameter("--reinforce and --imitate are mutually exclusive")
    if teacher_model and not imitate:
        raise typer.BadParameter("this option requires --imitate", param_hint="--teacher")
    signal_names = None if signals is None else options.parse_signals(signals)

    # These imports are slow, so they follow the validation of the options.
    from compro_cli.features.store import FeatureSource
    from compro_cli.jobs.train import TrainJob, run_train_job
    from compro_cli.training.config import MethodName, TrainingOverrides

    method = MethodName.SUPERVISED
    if reinforce:
        method = MethodName.REINFORCE
    elif imitate:
        method = MethodName.DISTILLATION
    overrides = TrainingOverrides(
        preset=preset,
        size=size,
        signals=signal_names,
        length_levels=LENGTH_LEVELS[levels] if levels else None,
        seed=seed,
        settings=settings,
        method=method,
    )
    job = TrainJob(
        feature_source=FeatureSource(features, ids, classes),
        train_path=controls,
        validation_path=validation_path,
        output_directory=output_directory,
        overrides=overrides,
        device=device,
        overwrite=overwrite,
        init_model=init_model,
        teacher_model=teacher_model,
        worker_count=worker_count,
    )
    manifest = run_train_job(job)
    log.info("wrote %s checkpoint to %s", "the" if manifest.trained else "an untrained", output_directory)


def _parse_settings(assignments: list[str], epoch_count: int | None) -> dict[str, object]:
    """Return {key: value} for the `--set` options in `assignments`, which take precedence over `--epochs`."""
    settings: dict[str, object] = {} if epoch_count is None else {"epochs": epoch_count}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise typer.BadParameter(f"{assignment!r} has no '='; expected KEY=VALUE", param_hint="--set")
        settings[key] = value
    return settings
