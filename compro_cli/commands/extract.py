"""The `compro extract` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.progress import log
from compro_cli.signals.region_options import BoxFormat


def run_extract_command(
    images: Annotated[
        list[Path],
        typer.Argument(
            help="Read these images, WebDataset shards or directories of either, or the paths in a .txt file or in -."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="Write the features to this HDF5 file.")],
    boxes: Annotated[
        list[Path] | None,
        typer.Option(
            help="Also extract a region for each box and name in this control table. The option is repeatable."
        ),
    ] = None,
    box_format: Annotated[
        BoxFormat, typer.Option(help="The meaning of a box's four numbers. COCO's are xywh.")
    ] = BoxFormat.XYXY,
    id_column: options.IdColumn = None,
    shard: options.ShardOption = options.DEFAULT_SHARD,
    device: options.Device = "auto",
    max_errors: options.MaxErrors = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Extract region features from images: the whole image, detected objects and any requested boxes and names.

    If it is interrupted, the same command resumes it.

    Example: compro extract images -o feats.h5 --boxes controls.parquet
    """
    from compro_cli.extraction.image_sets import find_images
    from compro_cli.jobs.extract import ExtractJob, run_extract_job

    job = ExtractJob(
        images=find_images(*images),
        output_path=output,
        box_tables=tuple(boxes or ()),
        box_format=box_format,
        device=device,
        overwrite=overwrite,
        shard=shard,
        id_column=id_column,
    )
    stats = run_extract_job(job)
    log.info("wrote the regions of %d images to %s; %d errors", stats.success_count, output, stats.error_count)
    options.exit_on_errors(stats, max_errors)
