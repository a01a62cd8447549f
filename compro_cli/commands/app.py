"""The `compro` command. Each subcommand imports its job only when it runs, which keeps start-up fast."""

import logging
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from types import FrameType
from typing import Annotated, NoReturn

import typer
from tqdm.contrib.logging import logging_redirect_tqdm

from compro_cli.commands.adapt import run_adapt_command
from compro_cli.commands.align import run_align_command
from compro_cli.commands.cache import run_cache_command
from compro_cli.commands.caption import run_caption_command
from compro_cli.commands.controls import run_controls_command
from compro_cli.commands.convert import run_convert_command
from compro_cli.commands.demo import run_demo_command
from compro_cli.commands.export import run_export_command
from compro_cli.commands.extract import run_extract_command
from compro_cli.commands.help import Command, CommandGroup
from compro_cli.commands.inspect import run_inspect_command
from compro_cli.commands.prepare import run_prepare_command
from compro_cli.commands.report import run_report_command
from compro_cli.commands.score import run_score_command
from compro_cli.commands.train import run_train_command
from compro_cli.errors import ComproError
from compro_cli.progress import escape_control_characters, log

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo_command,
    "caption": run_caption_command,
    "score": run_score_command,
    "report": run_report_command,
    "controls": run_controls_command,
    "extract": run_extract_command,
    "convert": run_convert_command,
    "adapt": run_adapt_command,
    "prepare": run_prepare_command,
    "align": run_align_command,
    "train": run_train_command,
    "export": run_export_command,
    "inspect": run_inspect_command,
    "cache": run_cache_command,
}

app = typer.Typer(
    cls=CommandGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command_name, run_command in _COMMANDS.items():
    app.command(command_name, cls=Command)(run_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"compro {version('compro')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Caption images in bulk, choosing the regions to mention, the length and the tense."""


def _exit_on_signal(signal_number: int, _frame: FrameType | None) -> NoReturn:
    """Exit with the shell's status for `signal_number`. SystemExit unwinds the stack, which removes temporary files."""
    sys.exit(128 + signal_number)


def main() -> None:
    """Run the command line, printing a ComproError or an OSError as one line with exit status 1."""
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(logging.StreamHandler())
    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        with logging_redirect_tqdm([log]):
            app()
    except (ComproError, OSError) as error:
        sys.exit(escape_control_characters(f"error: {' '.join(str(error).split())}"))
