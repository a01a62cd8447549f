"""The `score` command."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from compro_cli.commands import options
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.tables.formats import TableFormat

_DISPLAY_NAMES = {
    "bleu4": "BLEU-4",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr-D",
    "iou": "IoU",
    "regions_ok": "regions",
    "wording_ok": "wording",
    "compliant": "compliant",
}
_UNSCALED_METRICS = ("nw", "iou")


def run_score_command(
    captions: Annotated[
        list[Path],
        typer.Argument(help="Tables with a caption column, which are scored as one corpus; - reads standard input."),
    ],
    references: Annotated[
        Path | None,
        typer.Option(
            help="Read references from this COCO captions file, Karpathy file, table or directory of .txt sidecars.",
            show_default="the reference column",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as one JSON object.")] = False,
    pool: Annotated[
        Literal["none", "control", "image"],
        typer.Option(help="Pool the references of rows with the same image and region sets, or with the same image."),
    ] = "none",
    meteor: Annotated[bool, typer.Option("--meteor", help="Also compute METEOR, which requires Java.")] = False,
    spice: Annotated[
        bool, typer.Option("--spice", help="Also compute SPICE, which requires Java and CoreNLP.")
    ] = False,
    is_tokenized: Annotated[
        bool, typer.Option("--tokenised", help="Treat captions and references as tokenized: split on whitespace only.")
    ] = False,
    word_vectors: Annotated[
        Path | None, typer.Option(help="A GloVe file to use for NW and IoU instead of the packaged word vectors.")
    ] = None,
    levels: options.RecordedLevels = None,
    input_format: Annotated[
        TableFormat | None, typer.Option(help="The format of the tables.", show_default="inferred from each file name")
    ] = None,
    max_errors: options.MaxErrors = 0,
    quiet: options.Quiet = False,
) -> None:
    """Measure the control compliance of captions, and their accuracy if there are references.

    Example: compro score results.json --references captions_val2014.json
    """
    from compro_cli.evaluation.corpus import ReferencePooling
    from compro_cli.jobs.score import ScoreJob, run_score_job

    job = ScoreJob(
        tables=tuple(captions),
        references=references,
        input_format=input_format,
        pool=ReferencePooling(pool),
        java_metrics=tuple(name for name, is_enabled in (("meteor", meteor), ("spice", spice)) if is_enabled),
        word_vectors=word_vectors,
        length_ranges=LENGTH_LEVELS[levels].ranges if levels else None,
        is_tokenized=is_tokenized,
    )
    scores, stats = run_score_job(job)
    if as_json:
        print(json.dumps(scores))
    else:
        _print_scores(scores)
    options.exit_on_errors(stats, max_errors)


def _print_scores(scores: dict[str, Any]) -> None:
    for name, value in scores.items():
        if isinstance(value, float):
            display_name = _DISPLAY_NAMES.get(name, name.upper())
            decimal_count = 3 if name in _UNSCALED_METRICS else 2
            print(f"{display_name:9} {value:8.{decimal_count}f}")
    print(scores["signature"])
