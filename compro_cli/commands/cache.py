"""The `compro cache` command."""

from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.progress import escape_control_characters, log


def run_cache_command(
    prune: Annotated[bool, typer.Option("--prune", help="Delete the entries that this version cannot use.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Delete every entry.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """List or delete the cached models and image features. A deleted entry is built again when it is needed.

    Example: compro cache --prune
    """
    from compro_cli.jobs.cache import delete_cache_entry, list_cache_entries
    from compro_cli.storage.cache_directory import get_cache_directory

    if prune and clear:
        raise typer.BadParameter("give either --prune or --clear, not both")
    deleted_bytes = 0
    remaining_bytes = 0
    for entry in list_cache_entries():
        status = "usable" if entry.is_usable else "stale"
        if clear or (prune and not entry.is_usable):
            status = "deleted" if delete_cache_entry(entry) else "in use"
        if status == "deleted":
            deleted_bytes += entry.byte_count
        else:
            remaining_bytes += entry.byte_count
        print(f"{_format_size(entry.byte_count):>12}  {status:7}  {escape_control_characters(entry.name)}")
    deleted = f"; deleted {_format_size(deleted_bytes)}" if prune or clear else ""
    log.info("%s in %s%s", _format_size(remaining_bytes), get_cache_directory(), deleted)


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB"
