"""The options with which `controls` and `align` read object detection annotations."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from compro_cli.datasets.annotations import AnnotationSource

Annotations = Annotated[
    list[Path] | None,
    typer.Option(
        help="Use the boxes and class names in this COCO instances file or directory of YOLO labels. "
        "The option is repeatable."
    ),
]
YoloClasses = Annotated[
    Path | None,
    typer.Option(help="For YOLO labels, read the class names from this text file, one per line, or from data.yaml."),
]


def parse_annotation_source(paths: list[Path] | None, classes_path: Path | None) -> "AnnotationSource":
    from compro_cli.datasets.annotations import AnnotationSource

    if classes_path and not paths:
        raise typer.BadParameter("it names YOLO's classes, so it requires --annotations", param_hint="--classes")
    return AnnotationSource(tuple(paths or ()), classes_path)
