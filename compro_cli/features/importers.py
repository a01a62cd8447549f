"""Importers for the feature files that detectors write: TSV, npz and npy."""

import codecs
import json
import re
import zlib
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np

from compro_cli.errors import ComproError, RowError
from compro_cli.features.image_features import ArrayName, ImageArrays, ImageFeatures
from compro_cli.storage.files import list_visible_files
from compro_cli.tables.messages import format_value

_NUMPY_SUFFIXES = (".npz", ".npy")
_NPZ_FEATURE_KEYS = ("x", "feat", "features", "z")
_NPZ_BOX_KEYS = ("bbox", "boxes")
_NPZ_CLASS_KEYS = {ArrayName.CLASS_SCORES: ("cls_prob",), ArrayName.CLASS_IDS: ("objects_id", "obj_id")}
_NPZ_SIZE_KEYS = ("image_w", "image_h")

# The official bottom-up-attention files end in .tsv.0, .tsv.1 and so on.
_TSV_PART_SUFFIXES = tuple(f".{part_index}" for part_index in range(100))
_BOTTOM_UP_COLUMNS = ("id", "width", "height", "count", "boxes", "features")
_LXMERT_COLUMNS = ("id", "height", "width", "obj_id", "obj_conf", "attr_id", "attr_conf", "count", "boxes", "features")
_TSV_COLUMNS_BY_COUNT = {len(columns): columns for columns in (_BOTTOM_UP_COLUMNS, _LXMERT_COLUMNS)}
_TSV_COLUMN_BY_HEADER_NAME = {
    "image_id": "id",
    "img_id": "id",
    "image_w": "width",
    "img_w": "width",
    "image_h": "height",
    "img_h": "height",
    "num_boxes": "count",
    "objects_id": "obj_id",
}
_TSV_LAYOUT_DESCRIPTION = "6 (bottom-up-attention), 10 (LXMERT), or an id and a JSON object (VinVL)"
_TSV_HEADER_PATTERN = re.compile(rb'(\xef\xbb\xbf)?([^\t]{0,20}\t){0,20}"?im(age|g)_id"?\s', re.IGNORECASE)
_VINVL_COLUMN_COUNT = 2
_VINVL_GEOMETRY_DIM = 6  # Normalized xyxy, width and height.
_TSV_BUFFER_BYTES = 4 << 20  # A line is about 0.5 MB.

_DECODE_ERRORS = (RowError, ValueError, OSError, EOFError, RecursionError, BadZipFile, TokenError, zlib.error)


@dataclass(frozen=True, slots=True)
class ImportEntry:
    """One image of a feature file. Decoding is deferred, so that a resumed job can skip it."""

    source_location: str
    byte_count: int
    decode_arrays: Callable[[], tuple[str, ImageArrays]]  # Returns the image id and its arrays.

    def decode_image(self, class_names: list[str] | None, feature_dim: int | None = None) -> ImageFeatures:
        """Return the image. Raise RowError if it is invalid, or if `feature_dim` is given and differs from its own."""
        try:
            image_id, arrays = self.decode_arrays()
            image = ImageFeatures.from_arrays(image_id, arrays, class_names)
            if feature_dim not in (None, image.features.shape[1]):
                raise RowError(
                    f"image {image_id} has features of shape {image.features.shape}; expected dimension {feature_dim}, "
                    "as in the other images. It is truncated, has a wrong region count, or is from another detector"
                )
            return image
        except _DECODE_ERRORS as error:
            # numpy's message recommends allow_pickle, which is unsafe and is not an option of this command.
            reason = "the file is pickled or corrupt, and is not loaded" if "pickle" in str(error) else error
            raise RowError(f"{self.source_location}: {reason}") from error


def find_feature_files(source_path: Path) -> list[Path]:
    """Return the feature files below the directory `source_path`, or `[source_path]` if it is a file."""
    if not source_path.exists():
        raise ComproError(f"{source_path} does not exist")
    candidates = list_visible_files(source_path, {".tsv", *_NUMPY_SUFFIXES, *_TSV_PART_SUFFIXES})
    file_paths = [path for path in candidates if path == source_path or _is_feature_file(path)]
    if not file_paths:
        raise ComproError(f"found no .tsv, .npz or .npy file of region features at {source_path}")
    return file_paths


def iterate_entries(path: Path) -> Iterator[ImportEntry]:
    """Yield one entry if `path` is a numpy file, and otherwise one for each TSV line."""
    if path.suffix.lower() in _NUMPY_SUFFIXES:
        yield ImportEntry(str(path), path.stat().st_size, partial(_decode_numpy_file, path))
        return
    header_columns = None
    with path.open("rb", buffering=_TSV_BUFFER_BYTES) as file:
        for line_number, line in enumerate(file, start=1):
            if _TSV_HEADER_PATTERN.match(line):
                header_columns = _parse_tsv_header(line)
            elif not line.isspace():
                decode_arrays = partial(_decode_tsv_line, line, header_columns)
                yield ImportEntry(f"{path}, line {line_number}", len(line), decode_arrays)


def _is_feature_file(path: Path) -> bool:
    if path.suffix in _TSV_PART_SUFFIXES:
        return ".tsv" in path.name.lower()
    # self-critical.pytorch writes region features to `<prefix>_att`, and other arrays to two sibling directories.
    for directory in _list_parent_aliases(path):
        prefix, _, array_kind = directory.name.rpartition("_")
        if array_kind in ("box", "fc") and (directory.parent / f"{prefix}_att").is_dir():
            return False
    return True


def _list_parent_aliases(path: Path) -> list[Path]:
    """Return the directory of `path` with and without symlinks resolved. Its siblings may be beside either."""
    return [path.absolute().parent, path.resolve().parent]


def _split_tsv_line(line: bytes) -> list[bytes]:
    return [value.strip().strip(b'"') for value in line.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\t")]


def _parse_tsv_header(line: bytes) -> tuple[str, ...] | None:
    """Return the columns that `line` names, or None if they lack one that is required."""
    names = [value.decode(errors="replace").lower() for value in _split_tsv_line(line)]
    columns = tuple(_TSV_COLUMN_BY_HEADER_NAME.get(name, name) for name in names)
    return columns if set(columns).issuperset(_BOTTOM_UP_COLUMNS) else None


def _decode_tsv_line(line: bytes, header_columns: tuple[str, ...] | None) -> tuple[str, ImageArrays]:
    values = _split_tsv_line(line)
    if len(values) == _VINVL_COLUMN_COUNT and values[1].startswith((b"{", b"[")):
        is_quoted = line.rstrip().endswith(b'"')  # A CSV writer quotes the cell, and doubles the quotes inside it.
        cell = json.loads(values[1].replace(b'""', b'"') if is_quoted else values[1])
        return _parse_image_id(values[0]), _decode_vinvl_cell(cell)
    columns = header_columns or _TSV_COLUMNS_BY_COUNT.get(len(values), ())
    if len(values) != len(columns):
        expected = f"{len(columns)}, as in the header" if columns else _TSV_LAYOUT_DESCRIPTION
        raise RowError(f"found {len(values)} columns; expected {expected}")
    cells = dict(zip(columns, values, strict=True))
    return _parse_image_id(cells["id"]), {
        ArrayName.FEATURES: _decode_base64_array(cells, "features", "<f4"),
        ArrayName.BOXES: _decode_base64_array(cells, "boxes", "<f4"),
        ArrayName.SIZE: np.array([_parse_positive_number(cells, column) for column in ("width", "height")]),
        ArrayName.CLASS_IDS: _decode_base64_array(cells, "obj_id", "<i8").ravel() if "obj_id" in cells else None,
    }


def _parse_image_id(value: bytes) -> str:
    if not value:
        raise RowError("the image id is empty")
    return value.decode()


def _decode_vinvl_cell(cell: Any) -> ImageArrays:
    """Decode the JSON `cell` of VinVL's feature.tsv or predictions.tsv."""
    try:
        if "features" in cell:
            cells = {"features": cell["features"].encode(), "count": str(cell["num_boxes"]).encode()}
            features, geometry = np.hsplit(_decode_base64_array(cells, "features", "<f4"), [-_VINVL_GEOMETRY_DIM])
            return {ArrayName.FEATURES: features, ArrayName.BOXES: geometry[:, :4], ArrayName.SIZE: np.ones(2)}
        objects = cell if isinstance(cell, list) else cell["objects"]
        features = np.array([np.frombuffer(b64decode(entry["feature"], validate=True), "<f4") for entry in objects])
        return {
            ArrayName.FEATURES: features,
            ArrayName.BOXES: np.array([entry["rect"] for entry in objects]),
            ArrayName.LABELS: np.array([entry["class"] for entry in objects]),
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise RowError(
            f"the JSON column is invalid ({type(error).__name__} {error}); expected VinVL's num_boxes and features, "
            "or its objects, each with rect, class and feature"
        ) from error


def _parse_positive_number(cells: dict[str, bytes], column: str) -> float:
    with suppress(ValueError):
        number = float(cells[column])
        if 0 < number < np.inf:
            return number
    raise RowError(
        f"the {column} is {format_value(cells[column].decode(errors='replace'))}; expected a positive number"
    )


def _decode_base64_array(cells: dict[str, bytes], column: str, dtype: str) -> np.ndarray:
    """Decode `column` of `cells` to an array of `dtype`, with one row per region."""
    # Under Python 3, the original Python 2 script writes the repr of the bytes.
    encoded = cells[column].removeprefix(b"b'").removesuffix(b"'")
    region_count = int(_parse_positive_number(cells, "count"))
    try:
        return np.frombuffer(b64decode(encoded, validate=True), dtype).reshape(region_count, -1)
    except ValueError as error:
        raise RowError(f"the {column} column cannot be decoded: {error}") from error


def _decode_numpy_file(path: Path) -> tuple[str, ImageArrays]:
    with path.open("rb") as file:
        # `np.load` does not unpickle by default, and reads a member of an npz file only when it is accessed.
        content = np.load(file)
        members = {"feat": content} if isinstance(content, np.ndarray) else content
        features = _read_first_member(members, _NPZ_FEATURE_KEYS)
        boxes = _read_first_member(members, _NPZ_BOX_KEYS)
        size_values = [members[key] for key in _NPZ_SIZE_KEYS if key in members]
        if features is None:
            raise RowError(
                f"found the arrays {format_value(list(members))}; expected one of {', '.join(_NPZ_FEATURE_KEYS)}"
            )
        arrays: ImageArrays = {}
        for name, keys in _NPZ_CLASS_KEYS.items():
            with suppress(ValueError):  # Classes are optional, so pickled ones do not invalidate the image.
                arrays[name] = _read_first_member(members, keys)
    if boxes is None:
        boxes = _read_sibling_boxes(path)
    # Some extractors store features with shape (feature_dim, region_count).
    if boxes is not None and features.shape[1:] == boxes.shape[:1] != features.shape[:1]:
        features = features.T
    size = np.hstack(size_values) if len(size_values) == len(_NPZ_SIZE_KEYS) else None
    return path.stem, arrays | {ArrayName.FEATURES: features, ArrayName.BOXES: boxes, ArrayName.SIZE: size}


def _read_first_member(members: Mapping[str, Any], keys: tuple[str, ...]) -> np.ndarray | None:
    return next((members[key] for key in keys if key in members), None)


def _read_sibling_boxes(feature_path: Path) -> np.ndarray | None:
    """Return the boxes of `feature_path` from self-critical.pytorch's `<prefix>_box` directory, if that exists."""
    for directory in _list_parent_aliases(feature_path):
        box_directory = directory.parent / f"{directory.name.removesuffix('_att')}_box"
        if box_directory.is_dir():
            return np.load(box_directory / f"{feature_path.stem}.npy")
    return None
