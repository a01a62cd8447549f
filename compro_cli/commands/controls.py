"""The `compro controls` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import annotation_options, options
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.progress import log


def run_controls_command(
    features: Annotated[
        Path, typer.Argument(metavar="FEATS", help="Sample controls for these region features or images.")
    ],
    annotations: annotation_options.Annotations = None,
    classes: annotation_options.YoloClasses = None,
    per_image: Annotated[int, typer.Option(min=1, max=1000, help="Sample this many distinct rows per image.")] = 5,
    seed: Annotated[int, typer.Option(min=0, help="Seed the sampler. The same seed gives the same rows.")] = 0,
    output: options.TableOutput = None,
    format: options.OutputFormat = None,
    signals: Annotated[str | None, typer.Option(help="Vary these comma-separated signals.", show_default="all")] = None,
    levels: options.Levels = None,
    ids: options.Ids = None,
    device: options.Device = "auto",
    max_errors: options.MaxErrors = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Sample distinct controls that a caption can satisfy, for varied captions in bulk.

    Example: compro controls feats.h5 --per-image 5 --seed 0 | compro caption feats.h5 - -o out.parquet

    Example: compro controls images --annotations instances.json --per-image 5 -o controls.parquet
    """
    from compro_cli.features.store import FeatureSource
    from compro_cli.jobs.controls import ControlsJob, run_controls_job

    signal_names = options.parse_signals(signals)
    if not signal_names:
        raise typer.BadParameter(f"{signals!r} selects no signal; expected at least one", param_hint="--signals")
    if annotations and "regions" not in signal_names:
        raise typer.BadParameter(f"{signals!r} lacks regions, which --annotations needs", param_hint="--signals")
    output_path, output_format = options.resolve_output_format(output, format)
    job = ControlsJob(
        features=FeatureSource(features, ids),
        annotations=annotation_options.parse_annotation_source(annotations, classes),
        output_path=output_path,
        output_format=output_format,
        rows_per_image=per_image,
        seed=seed,
        signals=signal_names,
        length_levels=LENGTH_LEVELS[levels or "flickr"],
        device=device,
        overwrite=overwrite,
    )
    with options.exit_on_closed_pipe():
        stats = run_controls_job(job)
    log.info("wrote %d rows; %d errors", stats.success_count, stats.error_count)
    options.exit_on_errors(stats, max_errors)
