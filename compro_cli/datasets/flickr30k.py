"""A reader for Flickr30k Entities, which links phrases to boxes through coreference chains."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from compro_cli.datasets.common import SPLITS, GroundedCaption, iterate_json_list, open_json_stream, parse_split_name
from compro_cli.errors import ComproError
from compro_cli.progress import create_progress_bar
from compro_cli.storage.files import read_lines
from compro_cli.text.words import detokenize_text, get_head_word

# Captures the chain id and the phrase of "[/EN#1/people A baker]".
_PHRASE_PATTERN = re.compile(r"\[/EN#(\d+)\S* ([^\]]*)\]")

Box = list[float]


def read_flickr(dataset_directory: Path, karpathy_split_path: Path | None) -> Iterator[GroundedCaption]:
    """Yield the captions in `dataset_directory` that have at least one phrase with a box.

    The splits are those of `karpathy_split_path` if it is given, and otherwise those of the dataset.
    """
    if karpathy_split_path:
        image_splits = _read_karpathy_splits(karpathy_split_path)
    else:
        image_splits = _read_dataset_splits(dataset_directory)
    with create_progress_bar("preparing", "images", len(image_splits)) as progress_bar:
        for image_id, split in image_splits:
            yield from _read_captions(dataset_directory, image_id, split)
            progress_bar.update()


def _read_dataset_splits(dataset_directory: Path) -> list[tuple[str, str]]:
    """Return (image id, split) for each line of the split files in `dataset_directory`."""
    split_paths = {split: dataset_directory / f"{split}.txt" for split in SPLITS}
    for path in split_paths.values():
        if not path.is_file():
            raise ComproError(
                f"{path} is missing; pass the directory with Sentences/, Annotations/, train.txt, val.txt "
                "and test.txt, or pass Karpathy's file as --split"
            )
    return [(image_id, split) for split, path in split_paths.items() for image_id in read_lines(path)]


def _read_karpathy_splits(path: Path) -> list[tuple[str, str]]:
    """Return (image id, split) for each image in the JSON file `path`."""
    with open_json_stream(path, "Karpathy's split") as file:
        image_splits = [
            (Path(image["filename"]).stem, parse_split_name(image["split"]))
            for image in iterate_json_list(file, "images")
        ]
        if not image_splits:
            raise ValueError("the list `images` is missing or empty")
    return image_splits


def _read_captions(dataset_directory: Path, image_id: str, split: str) -> Iterator[GroundedCaption]:
    image_size, boxes_by_chain_id = _read_annotation(dataset_directory / "Annotations" / f"{image_id}.xml")
    for line in read_lines(dataset_directory / "Sentences" / f"{image_id}.txt"):
        # After the leading text, each phrase gives three segments: its chain id, its text and the following text.
        text, *segments = _PHRASE_PATTERN.split(" ".join(line.split()))
        box_sets = []
        spans = []
        for chain_id, phrase, following_text in zip(segments[::3], segments[1::3], segments[2::3], strict=True):
            if chain_id in boxes_by_chain_id:
                box_sets.append(boxes_by_chain_id[chain_id])
                spans.append((len(text), len(text) + len(phrase)))
            text += phrase + following_text
        if box_sets:
            text, spans = detokenize_text(text, spans)
            labels = [get_head_word(text[start:end]) for start, end in spans]
            cells = {"image_id": image_id, "boxes": box_sets, "image_size": image_size, "labels": labels}
            yield GroundedCaption(split, text, spans, cells)


def _read_annotation(path: Path) -> tuple[tuple[int, int], dict[str, list[Box]]]:
    """Return the image's (width, height) and {chain id: boxes} from the XML file `path`."""
    boxes_by_chain_id = defaultdict(list)
    try:
        root = ElementTree.parse(path).getroot()
        width = int(root.findtext("size/width", ""))
        height = int(root.findtext("size/height", ""))
        for entity in root.iterfind("object[bndbox]"):
            x1, y1, x2, y2 = (float(entity.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax"))
            for name_element in entity.iterfind("name"):
                # The stored coordinates are 1-based and inclusive.
                boxes_by_chain_id[name_element.text or ""].append([x1 - 1, y1 - 1, x2, y2])
    except (ElementTree.ParseError, ValueError) as error:
        raise ComproError(f"{path} is not a Flickr30k Entities annotation: {error}") from error
    return (width, height), boxes_by_chain_id
