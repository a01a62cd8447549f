"""A reader for COCO Entities, which links words to the detections in Show, Control and Tell's features."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import ijson

from compro_cli.datasets.common import GroundedCaption, open_json_stream, parse_split_name
from compro_cli.progress import create_progress_bar
from compro_cli.text.words import detokenize_text

_ANNOTATION_FILE = "coco_entities_release.json"
_UNDETECTED_LABEL = "_"


def read_coco(source_path: Path, use_boxes: bool) -> Iterator[GroundedCaption]:
    """Yield the captions that have a detected phrase, from the annotation file or its directory, `source_path`.

    Validation and test captions that have an undetected phrase are skipped. With `use_boxes`, regions are given as
    boxes instead of region indices.
    """
    path = source_path / _ANNOTATION_FILE if source_path.is_dir() else source_path
    with (
        open_json_stream(path, "COCO Entities") as file,
        create_progress_bar("preparing", "bytes", path.stat().st_size) as progress_bar,
    ):
        for image_id, annotations in ijson.kvitems(file, "", use_float=True):
            for sentence, annotation in annotations.items():
                caption = _parse_caption(image_id, sentence, annotation, use_boxes)
                is_fully_detected = _UNDETECTED_LABEL not in annotation["det_sequences"]
                if caption.spans and (caption.split == "train" or is_fully_detected):
                    yield caption
            progress_bar.update(file.tell() - progress_bar.n)


def _parse_caption(image_id: str, sentence: str, annotation: dict[str, Any], use_boxes: bool) -> GroundedCaption:
    word_labels = annotation["det_sequences"]
    words = sentence.split()
    if len(words) != len(word_labels):
        # The annotation may also label the empty word between two consecutive spaces.
        words = sentence.split(" ")
    if len(words) != len(word_labels):
        raise ValueError(
            f"image {image_id} has {len(word_labels)} det_sequences for {sentence!r}; expected {len(words)}"
        )

    text = ""
    spans = []
    labels = []
    for label, labeled_words in groupby(zip(words, word_labels, strict=True), key=itemgetter(1)):
        phrase = " ".join(word for word, _ in labeled_words if word)
        if not phrase:
            continue
        if label not in (None, _UNDETECTED_LABEL) and annotation["detections"].get(label):
            spans.append((len(text), len(text) + len(phrase)))
            labels.append(label)
        text += f"{phrase} "
    text, spans = detokenize_text(text.rstrip(), spans)

    region_sets = [
        [box if use_boxes else region_index for region_index, box in annotation["detections"][label]]
        for label in labels
    ]
    region_column = "boxes" if use_boxes else "regions"
    cells = {"image_id": image_id, region_column: region_sets, "labels": labels}
    return GroundedCaption(parse_split_name(annotation["split"]), text, spans, cells)
