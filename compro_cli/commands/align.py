"""The `align` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import annotation_options, options
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.progress import log


def run_align_command(
    images: Annotated[
        Path, typer.Argument(help="Read the images in this directory or WebDataset shard, or listed in this .txt file.")
    ],
    captions: Annotated[
        Path,
        typer.Argument(help="Read this table, COCO captions file, Karpathy file or directory of .txt sidecars."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="Write the three tables to this directory.")],
    annotations: annotation_options.Annotations = None,
    classes: annotation_options.YoloClasses = None,
    holdout: Annotated[
        float,
        typer.Option(
            min=0, max=0.33, help="Of the images that have no split, put this fraction in val and as many in test."
        ),
    ] = 0.05,
    levels: options.Levels = None,
    shard: options.ShardOption = options.DEFAULT_SHARD,
    device: options.Device = "auto",
    max_errors: options.MaxErrors = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Align the noun phrases of plain captions with boxes, and write train.parquet, val.parquet and test.parquet.

    If it is interrupted, the same command resumes it.

    Example: compro align images captions.csv -o tables
    """
    from compro_cli.jobs.align import AlignJob, run_align_job
    from compro_cli.training.split_tables import format_row_counts

    job = AlignJob(
        image_source=images,
        captions_path=captions,
        output_directory=output,
        annotations=annotation_options.parse_annotation_source(annotations, classes),
        length_levels=LENGTH_LEVELS[levels or "flickr"],
        holdout_fraction=holdout,
        shard=shard,
        device=device,
        overwrite=overwrite,
    )
    row_counts, stats = run_align_job(job)
    log.info("wrote %s rows to %s; %d errors", format_row_counts(row_counts), output, stats.error_count)
    options.exit_on_errors(stats, max_errors)
