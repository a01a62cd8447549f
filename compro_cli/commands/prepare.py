"""The `prepare` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from compro_cli.commands import options
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.progress import log


def run_prepare_command(
    dataset: Annotated[Literal["flickr30k-entities", "coco-entities"], typer.Argument(help="The dataset in SOURCE.")],
    source: Annotated[
        Path, typer.Argument(help="The directory with Sentences/ and Annotations/, or coco_entities_release.json.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The directory in which to write the three tables.")],
    split: Annotated[
        Path | None,
        typer.Option(
            help="For Flickr30k: Karpathy's dataset_flickr30k.json, which assigns each image to a split.",
            show_default="train.txt, val.txt, test.txt",
        ),
    ] = None,
    boxes: Annotated[
        bool,
        typer.Option("--boxes", help="For COCO: write boxes, which work with any features, instead of region indices."),
    ] = False,
    levels: options.Levels = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Convert a dataset's annotations to train.parquet, val.parquet and test.parquet.

    Example: compro prepare flickr30k-entities flickr30k_entities -o tables
    """
    from compro_cli.datasets.coco import read_coco
    from compro_cli.datasets.flickr30k import read_flickr
    from compro_cli.jobs.prepare import run_prepare_job
    from compro_cli.training.split_tables import format_row_counts

    is_coco = dataset == "coco-entities"
    if is_coco and split:
        raise typer.BadParameter("coco-entities already contains Karpathy's split; omit --split", param_hint="--split")
    captions = read_coco(source, boxes) if is_coco else read_flickr(source, split)
    default_levels = "coco" if is_coco else "flickr"
    row_counts = run_prepare_job(captions, output, LENGTH_LEVELS[levels or default_levels], overwrite)
    log.info("wrote %s rows to %s", format_row_counts(row_counts), output)
