"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.progress import log
from compro_cli.signals.region_options import BoxFormat, MissingMention

_RECORDED = "Options that `caption` was run with, which only a Parquet table records"


def run_report_command(
    captions: Annotated[Path, typer.Argument(help="An output table of `caption`, or a directory of its shards.")],
    images: Annotated[Path, typer.Option(help="The images: a directory, a WebDataset shard, or a text file of paths.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path("report.html"),
    features: Annotated[
        Path | None,
        typer.Option(help="The features that were captioned.", show_default="cached or extracted from --images"),
    ] = None,
    mention: Annotated[
        list[str] | None,
        typer.Option(help="The names for rows that give no regions.", metavar="NAMES", rich_help_panel=_RECORDED),
    ] = None,
    missing_mention: Annotated[
        MissingMention | None,
        typer.Option(
            help="The treatment of a name that is not in the image.", show_default="force", rich_help_panel=_RECORDED
        ),
    ] = None,
    box_format: Annotated[
        BoxFormat | None,
        typer.Option(help="The meaning of a box's four numbers.", show_default="xyxy", rich_help_panel=_RECORDED),
    ] = None,
    min_box_iou: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="The minimum IoU of a box with its region.", show_default="0", rich_help_panel=_RECORDED
        ),
    ] = None,
    levels: options.RecordedLevels = None,
    ids: options.Ids = None,
    classes: options.Classes = None,
    device: options.Device = "auto",
    max_errors: options.MaxErrors = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a self-contained HTML page that shows each caption with its image, boxes, phrases and compliance.

    Example: compro report out.parquet --features feats.h5 --images images -o report.html
    """
    from compro_cli.features.store import FeatureSource
    from compro_cli.jobs.report import ReportJob, run_report_job

    job = ReportJob(
        table_path=captions,
        image_source=images,
        output_path=output,
        # `caption` accepts images as its features, so --features may name the images too.
        features=FeatureSource(features, ids, classes) if features and features != images else None,
        defaults={"mention": options.parse_names(mention)} if mention else None,
        length_ranges=LENGTH_LEVELS[levels].ranges if levels else None,
        region_options={"missing_mention": missing_mention, "box_format": box_format, "min_box_iou": min_box_iou},
        overwrite=overwrite,
        device=device,
    )
    stats = run_report_job(job)
    log.info("wrote %d rows to %s; %d errors", stats.success_count, output, stats.error_count)
    options.exit_on_errors(stats, max_errors)
