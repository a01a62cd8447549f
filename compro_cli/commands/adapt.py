"""The `compro adapt` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.progress import log


def run_adapt_command(
    features: Annotated[
        Path, typer.Argument(metavar="FEATS", help="Adapt to these features from another detector. They need boxes.")
    ],
    images: Annotated[
        Path, typer.Argument(help="Read some of the features' images from this directory or list of paths.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="Write the adapted checkpoint to this directory.")],
    model: Annotated[str, typer.Option(metavar="SIZE|DIR", help="Adapt this starter or checkpoint.")] = "base",
    max_image_count: Annotated[int, typer.Option("--photos", min=10, help="Use at most this many images.")] = 2000,
    ids: options.Ids = None,
    device: options.Device = "auto",
    max_errors: options.MaxErrors = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Fit a checkpoint to another detector's features, using images and no captions.

    Example: compro adapt other.h5 images -o adapted
    """
    from compro_cli.features.store import FeatureSource
    from compro_cli.jobs.adapt import AdaptJob, run_adapt_job

    job = AdaptJob(
        features=FeatureSource(features, ids),
        image_source=images,
        output_directory=output,
        model=model,
        max_image_count=max_image_count,
        device=device,
        overwrite=overwrite,
    )
    stats = run_adapt_job(job)
    log.info("fitted to %d images; next: compro caption %s --model %s", stats.success_count, features, output)
    options.exit_on_errors(stats, max_errors)
