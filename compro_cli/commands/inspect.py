"""The `compro inspect` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.progress import format_terminal_value


def run_inspect_command(
    path: Annotated[
        Path | None,
        typer.Argument(help="Describe this feature file, table, checkpoint or bundle.", show_default="this machine"),
    ] = None,
    ids: options.Ids = None,
    classes: options.Classes = None,
) -> None:
    """Describe a file. Without a path, print the package versions and whether CUDA works, or why it does not.

    Example: compro inspect feats.h5
    """
    from compro_cli.features.store import FeatureSource
    from compro_cli.jobs.inspect import describe_machine, describe_path

    properties = describe_path(FeatureSource(path, ids, classes)) if path else describe_machine()
    label_length = max(len(format_terminal_value(label)) for label in properties)
    for label, value in properties.items():
        print(f"{format_terminal_value(label):{label_length}}  {format_terminal_value(value)}")
