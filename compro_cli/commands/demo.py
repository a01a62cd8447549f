"""The `compro demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.progress import log


def run_demo_command(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write feats.h5 and controls.parquet to this directory.")
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Caption the packaged example and print a table.

    Example: compro demo -o demo
    """
    from compro_cli.captioning.config import PipelineConfig
    from compro_cli.commands.terminal import TerminalWriter
    from compro_cli.engine.params import EngineConfig
    from compro_cli.features.store import FeatureSource
    from compro_cli.jobs.caption import CaptionJob, run_caption_job
    from compro_cli.jobs.demo import DEMO_CONTROLS_PATH, DEMO_FEATURES_PATH, write_demo_files

    if output:
        write_demo_files(output, overwrite)
    config = PipelineConfig(FeatureSource(DEMO_FEATURES_PATH), DEMO_CONTROLS_PATH)
    stats = run_caption_job(CaptionJob(config, EngineConfig.from_options(device)), TerminalWriter())
    options.exit_on_errors(stats, max_errors=0)
    if output:
        log.info("next: compro caption %s %s -o out.parquet", output / "feats.h5", output / "controls.parquet")
