"""The `compro export` command."""

from pathlib import Path
from typing import Annotated

import typer

from compro_cli.commands import options
from compro_cli.errors import ComproError
from compro_cli.formats.manifests import CheckpointManifest, ModelSize, Precision
from compro_cli.progress import log


def run_export_command(
    size: Annotated[ModelSize | None, typer.Option(help="Export this size of GPT-2.", show_default="base")] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="Export this checkpoint directory, written by `train`.", show_default="the starter model"),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the bundle to this directory.", show_default="the user cache"),
    ] = None,
    precision: Annotated[
        list[Precision] | None,
        typer.Option(
            help="Export the graphs of this precision. It can be repeated. The cache gains the others on first use.",
            show_default="this machine's for the cache, and all three for --output",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Export a checkpoint and GPT-2 as an ONNX bundle, verify it against torch, and print its path.

    Example: compro export --checkpoint checkpoint -o bundle
    """
    from compro_cli import bundle_cache
    from compro_cli.devices import has_nvidia_driver

    checkpoint = checkpoint or bundle_cache.resolve_checkpoint(size or ModelSize.BASE)
    manifest = CheckpointManifest.load(checkpoint)
    if size not in (None, manifest.config.size):
        raise ComproError(f"--size is {size}, but {checkpoint} was trained for GPT-2 {manifest.config.size}")
    if not manifest.trained:
        log.warning("%s is untrained, so its bundle is useful only for timing", checkpoint)
    if output:
        bundle_cache.export_bundle(checkpoint, output, dict.fromkeys(precision or Precision), overwrite)
        print(output)
        return
    bundle = bundle_cache.load_cached_bundle(checkpoint, overwrite)
    for required_precision in precision or [Precision.FP16 if has_nvidia_driver() else Precision.FP32]:
        bundle.require_precision(required_precision)
    print(bundle.directory)
