"""The `convert` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.progress import log


def run_convert_command(
    source: Annotated[
        Path,
        typer.Argument(
            help="A bottom-up-attention, LXMERT or VinVL TSV file, or a directory of TSV, npz or npy files."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HDF5 file to write.")],
    classes: options.Classes = None,
    max_errors: options.MaxErrors = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Convert another detector's features to HDF5. If the job is interrupted, the same command resumes it.

    Example: compro convert trainval_resnet101_faster_rcnn_genome_36.tsv -o feats.h5
    """
    from compro_cli.jobs.convert import ConvertJob, run_convert_job

    stats = run_convert_job(ConvertJob(source, output, classes, overwrite))
    log.info("wrote the regions of %d images to %s; %d errors", stats.success_count, output, stats.error_count)
    options.exit_on_errors(stats, max_errors)
