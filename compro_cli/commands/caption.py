"""The `compro caption` command."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from compro_cli.commands import options
from compro_cli.engine.params import MAX_BEAMS, EngineConfig, LengthRule, Search
from compro_cli.errors import OptionError
from compro_cli.progress import log
from compro_cli.signals.region_options import BoxFormat, MissingMention, RegionOptions
from compro_cli.storage.files import STDIO, list_visible_files
from compro_cli.tables.formats import SUFFIXES_BY_FORMAT, DatasetFormat, TableFormat

_MODEL = "Model"
_LARGE_JOBS = "Large jobs"
_REGIONS = "Regions"
_DECODING = "Decoding"
_ROW_DEFAULTS = "Controls for rows that give none"
_IMAGE_FOLDER_METADATA_FILE = "metadata.jsonl"


def _define_option(panel: str, help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **settings)


def run_caption_command(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT... [CONTROLS]",
            help="Region features (an HDF5 file or a directory of them), or images: files, WebDataset shards, "
            "directories, or the paths in a .txt file or in -. A control table, or - for standard input, may follow; "
            "without one, each image gets one row.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Write to this file, or to this directory with --format txt.",
            show_default="standard output",
        ),
    ] = None,
    format: Annotated[
        Literal["parquet", "jsonl", "json", "csv", "tsv", "coco", "imagefolder", "txt"] | None,
        typer.Option(
            metavar="FORMAT",
            help="Write a table (parquet, jsonl, json, csv or tsv), COCO results (coco), a Hugging Face image folder "
            "(imagefolder) or one text file per image (txt).",
            show_default="from the output's extension, or jsonl",
        ),
    ] = None,
    only_compliant: Annotated[
        bool, typer.Option("--only-compliant", help="Omit the rows that have an error or miss a control.")
    ] = False,
    image_similarity: Annotated[
        bool,
        typer.Option(
            "--image-similarity", help="Add a column with SigLIP's cosine between each caption and its image."
        ),
    ] = False,
    id_column: options.IdColumn = None,
    input_format: Annotated[
        TableFormat | None,
        typer.Option(help="The format of the control table.", show_default="from its file name, or jsonl"),
    ] = None,
    word_vectors: Annotated[Path | None, typer.Option(help="A GloVe file for the region scores.")] = None,
    ids: options.Ids = None,
    classes: options.Classes = None,
    max_errors: options.MaxErrors = 0,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
    device: options.Device = "auto",
    model: Annotated[
        str, _define_option(_MODEL, "A starter's size, or the directory of a checkpoint or a bundle.")
    ] = "base",
    precision: Annotated[
        Literal["auto", "fp32", "fp16", "int8"],
        _define_option(_MODEL, "The numeric precision; auto is fp16 on CUDA and fp32 on the CPU."),
    ] = "auto",
    batch_size: Annotated[
        int | None, _define_option(_MODEL, "The number of rows per batch.", min=1, show_default="as memory allows")
    ] = None,
    beams: Annotated[int, _define_option(_DECODING, "The number of beams per caption.", min=1, max=MAX_BEAMS)] = 5,
    length_rule: Annotated[
        LengthRule,
        _define_option(_DECODING, "window enforces the word range, paper is ComPro's rule, and off only prompts."),
    ] = LengthRule.WINDOW,
    decay: Annotated[
        float | None,
        _define_option(
            _DECODING,
            "The factor applied to the stop token's probability for each word below the target length.",
            min=0.01,
            max=1,
            show_default="the model's",
        ),
    ] = None,
    no_repeat: Annotated[
        int,
        _define_option(_DECODING, "Ban repeated n-grams of this many tokens. 0 disables every repetition rule.", min=0),
    ] = Search().no_repeat,
    num_captions: Annotated[
        int, _define_option(_DECODING, "Write this many distinct captions per row, best first.", min=1, max=MAX_BEAMS)
    ] = 1,
    enforce: Annotated[
        bool, _define_option(_DECODING, "Search again for a row that misses a name, its tense or a text constraint.")
    ] = True,
    rerank: Annotated[
        bool,
        typer.Option(
            "--rerank", help="Choose among finished beams by their similarity to the image.", rich_help_panel=_DECODING
        ),
    ] = False,
    signals: Annotated[
        str | None, _define_option(_DECODING, "Use only these signals, such as length,tense; or none.")
    ] = None,
    mention: Annotated[
        list[str] | None,
        _define_option(_ROW_DEFAULTS, "Names that must appear, in order, such as dog,ball.", metavar="NAMES"),
    ] = None,
    length_level: Annotated[
        int | None, _define_option(_ROW_DEFAULTS, "The length level, from 1 (shortest) to 4.")
    ] = None,
    min_words: Annotated[int | None, _define_option(_ROW_DEFAULTS, "The minimum number of words.")] = None,
    max_words: Annotated[int | None, _define_option(_ROW_DEFAULTS, "The maximum number of words.")] = None,
    tense: Annotated[
        str | None,
        _define_option(
            _ROW_DEFAULTS,
            "The verb form: 'no v' (a red kite), 'be + v' (a kite is rising), 'v-ing' (a kite rising), "
            "'v' (a kite rises) or 'v-ed' (a kite tied to a post).",
        ),
    ] = None,
    max_chars: Annotated[int | None, _define_option(_ROW_DEFAULTS, "The maximum number of characters.")] = None,
    prefix: Annotated[
        str | None, _define_option(_ROW_DEFAULTS, "The exact text with which the caption starts.")
    ] = None,
    banned_words: Annotated[
        list[str] | None,
        _define_option(_ROW_DEFAULTS, "Words or phrases that must not appear, separated by commas.", metavar="WORDS"),
    ] = None,
    missing_mention: Annotated[
        MissingMention,
        _define_option(_REGIONS, "Treat a name that is not in the image as a row error, skip it, or force it in."),
    ] = MissingMention.ERROR,
    box_format: Annotated[
        BoxFormat, _define_option(_REGIONS, "The meaning of a box's four numbers. COCO's are xywh.")
    ] = BoxFormat.XYXY,
    min_box_iou: Annotated[
        float, _define_option(_REGIONS, "A box whose best stored region has a lower IoU is a row error.", min=0, max=1)
    ] = RegionOptions().min_box_iou,
    shard: options.ShardOption = options.DEFAULT_SHARD,
    workers: Annotated[
        int | None,
        _define_option(
            _LARGE_JOBS,
            "The number of processes that read and score rows.",
            min=0,
            show_default="0 on the CPU; up to 12 on CUDA",
        ),
    ] = None,
    ray: Annotated[
        str | None, _define_option(_LARGE_JOBS, "Run on this Ray cluster, or on a local one.", metavar="ADDRESS|local")
    ] = None,
) -> None:
    """Write a caption for each row of controls, with a compliance score per signal.

    With -o, the same command resumes an interrupted run.

    Example: compro caption feats.h5 controls.parquet -o out.parquet
    """
    from compro_cli.captioning.config import PipelineConfig
    from compro_cli.captioning.validation import parse_row_defaults
    from compro_cli.extraction.image_sets import find_images, resolve_input
    from compro_cli.features.store import FeatureSource
    from compro_cli.jobs.caption import CaptionJob, run_caption_job

    try:
        row_defaults = parse_row_defaults(
            mention=options.parse_names(mention),
            length_level=length_level,
            min_words=min_words,
            max_words=max_words,
            tense=tense,
            max_chars=max_chars,
            prefix=prefix,
            banned_words=options.parse_names(banned_words),
        )
    except OptionError as error:
        raise typer.BadParameter(str(error)) from error
    writer = None
    if output in (None, STDIO) and format is None and sys.stdout.isatty():
        from compro_cli.commands.terminal import TerminalWriter

        writer = TerminalWriter()
    output_path, output_format = _resolve_output(output, format)
    inputs, controls = _split_paths(paths)
    if ray and (output_path is None or controls == STDIO):
        raise typer.BadParameter("it needs -o, and controls in a file that the workers can read", param_hint="--ray")
    if id_column is not None and controls is None:
        raise typer.BadParameter("it needs a control table after the input", param_hint="--id-column")
    pipeline_config = PipelineConfig(
        features=find_images(*inputs) if inputs[1:] else resolve_input(FeatureSource(inputs[0], ids, classes)),
        controls_path=controls,
        controls_format=input_format,
        shard=shard,
        model=model,
        search_params=Search(beams, length_rule, decay, no_repeat, num_captions, enforce),
        signals=None if signals is None else options.parse_signals(signals),
        row_defaults=row_defaults,
        region_options=RegionOptions(missing_mention, box_format, min_box_iou),
        word_vectors_path=word_vectors,
        extraction_device=device,
        id_column=id_column,
        image_similarity=image_similarity,
        rerank=rerank,
        only_compliant=only_compliant,
    )
    engine_config = EngineConfig.from_options(device, precision, batch_size)
    job = CaptionJob(pipeline_config, engine_config, output_path, output_format, overwrite, workers, ray)
    with options.exit_on_closed_pipe():
        stats = run_caption_job(job, writer)
    seconds = stats.elapsed_seconds
    utilization = "" if stats.model_seconds is None else f" (model busy {stats.model_seconds / seconds:.0%})"
    means = "".join(f"; {column} {mean:.3f}" for column, mean in stats.compute_mean_scores().items())
    log.info(
        "%d captions in %.1f s%s, %d errors%s", stats.success_count, seconds, utilization, stats.error_count, means
    )
    if only_compliant:
        log.info("--only-compliant left out %d rows", stats.omitted_count)
    options.exit_on_errors(stats, max_errors)


def _split_paths(paths: list[Path]) -> tuple[list[Path], Path | None]:
    """Return the input paths and the control table, which is the last of several `paths` unless that holds images."""
    from compro_cli.extraction.image_sets import IMAGE_OR_TAR_SUFFIXES

    *inputs, last_path = paths
    if not inputs:
        return paths, None
    file_paths = list_visible_files(last_path) if last_path.is_dir() else [last_path]
    suffixes = {path.suffix.lower() for path in file_paths}
    if suffixes & IMAGE_OR_TAR_SUFFIXES and suffixes.isdisjoint(SUFFIXES_BY_FORMAT[TableFormat.PARQUET]):
        return paths, None
    if last_path == STDIO and STDIO in inputs:
        raise typer.BadParameter("standard input can hold the image paths or the controls, but not both")
    return inputs, last_path


def _resolve_output(output: Path | None, format: str | None) -> tuple[Path | None, TableFormat | DatasetFormat]:
    """Like `options.resolve_output_format`, but also for the dataset formats."""
    if format not in list(DatasetFormat):
        return options.resolve_output_format(output, TableFormat(format) if format else None)
    dataset_format = DatasetFormat(str(format))
    if output is None or output == STDIO:
        if dataset_format is not DatasetFormat.COCO:
            raise typer.BadParameter(f"{format} needs -o DIR, which may be the images' own", param_hint="--format")
        return None, dataset_format
    if dataset_format is DatasetFormat.IMAGE_FOLDER:
        if output.is_dir() or not output.suffix:
            return output / _IMAGE_FOLDER_METADATA_FILE, dataset_format
        if output.suffix != ".jsonl":
            raise typer.BadParameter(f"imagefolder needs -o DIR/{_IMAGE_FOLDER_METADATA_FILE}", param_hint="--format")
    return output, dataset_format
