"""Command classes whose `--help` shows the value that a parameter takes, instead of its Python type."""

import re
from functools import partial
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _replace_type_labels(ctx)
        super().format_help(ctx, formatter)


class CommandGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _replace_type_labels(ctx)
        super().format_help(ctx, formatter)


def _replace_type_labels(context: Any) -> None:
    # typer has no setting for this: an argument's `metavar` replaces its name, and `--help` takes no settings.
    for parameter in context.command.get_params(context):
        label = "" if getattr(parameter, "is_flag", False) else parameter.display_type_rich(context)
        parameter.display_type_rich = partial(_format_type_label, label)


def _format_type_label(label: str, ctx: Any) -> str:
    """Rewrite a list's `label`, such as `<list[Path]>`, as `<path>...`."""
    return re.sub(r"<list\[(.+)\]>", lambda match: f"<{match[1].lower()}>...", label)
