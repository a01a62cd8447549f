"""Converts the Python API's arguments to the inputs of a job. Each error names the argument."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from compro_cli.errors import OptionError, RowError
from compro_cli.extraction.image_sets import ImageFile, ImageSet, find_images, resolve_input
from compro_cli.extraction.images import MemoryImage, create_read_error
from compro_cli.features.image_features import ArrayName, ImageFeatures
from compro_cli.features.store import FeatureSource, write_features
from compro_cli.tables.chunk import Chunk
from compro_cli.tables.messages import format_value
from compro_cli.tables.schema_inference import infer_schema

_ARRAY_KEYS = (ArrayName.FEATURES, ArrayName.BOXES, ArrayName.SIZE, ArrayName.LABELS)
_PANDAS_INDEX_PREFIX = "__index_level_"


class CaptionInput(NamedTuple):
    features: FeatureSource | ImageSet
    image_ids: list[str] | None = None  # In the caller's order, if the caller gave the images one by one.


def create_type_error(name: str, value: object, expected: str) -> OptionError:
    return OptionError(f"{name} has the type {type(value).__name__}; expected {expected}")


def convert_path(name: str, value: object) -> Path:
    if not isinstance(value, str | PathLike):
        raise create_type_error(name, value, "a path")
    return Path(value)


def convert_names(name: str, value: object) -> list[Any] | None:
    """Return `value` as a list. As in the command's options, commas separate the entries of a string."""
    if value is None:
        return None
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",") if entry.strip()]
    if not isinstance(value, Iterable):
        raise create_type_error(name, value, "a string or a list of strings")
    return list(value)


def convert_to_json_value(value: object) -> Any:
    """Return `value` with lists for tuples and arrays, Python's numbers for numpy's, and text for any other object."""
    text = json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
    return json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))


def convert_table(name: str, value: Any) -> Path | pa.Table:
    """Convert a path, an object with the Arrow C stream interface, or a list of dicts."""
    if isinstance(value, str | PathLike):
        return Path(value)
    try:
        if hasattr(value, "__arrow_c_stream__"):
            table = value if isinstance(value, pa.Table) else pa.RecordBatchReader.from_stream(value).read_all()
            # pandas exports the unnamed index of a filtered DataFrame as a column.
            return table.drop_columns([name for name in table.column_names if name.startswith(_PANDAS_INDEX_PREFIX)])
        if isinstance(value, list | tuple):
            return _convert_records(name, value)
    except OptionError:
        raise
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise OptionError(
            f"{name} cannot be converted to an Arrow table: {error}. Give each column one type, or pass a list of dicts"
        ) from error
    raise create_type_error(name, value, "an Arrow table, a DataFrame, a list of dicts or a path")


def _convert_records(name: str, rows: Iterable[object]) -> pa.Table:
    """Convert `rows` as the rows of a JSON Lines file are converted, so that a column may mix types."""
    records = []
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise create_type_error(f"{name}[{index}]", row, "a dict of one row's cells")
        records.append(convert_to_json_value(dict(row)))
    schema = infer_schema(lambda: [records])
    return pa.table(Chunk(range(len(records)), list(records)).to_arrays(schema), schema=schema)


@contextmanager
def open_caption_input(name: str, value: object) -> Iterator[CaptionInput]:
    """Convert features or images. Arrays are written to a temporary file, from which worker processes can read."""
    if isinstance(value, str | PathLike):
        value = FeatureSource(Path(value))
    if isinstance(value, FeatureSource):
        yield CaptionInput(resolve_input(value))
        return
    if _is_array(value) and np.ndim(value) != 3:  # type: ignore[arg-type]
        value = [value]
    items = _list_items(name, value)
    if not any(_is_array(item) or isinstance(item, Mapping) for item in items.values()):
        images = _convert_items(name, items)
        yield CaptionInput(images, list(images))
        return
    with TemporaryDirectory() as directory:
        path = Path(directory, name)
        write_features(path, (_convert_arrays(name, key, item) for key, item in items.items()), None)
        yield CaptionInput(FeatureSource(path), [key.image_id for key in items])


def convert_images(name: str, value: object) -> ImageSet:
    """Convert a path, a PIL image, or a list or a dict of either."""
    if isinstance(value, str | PathLike):
        return find_images(Path(value))
    return _convert_items(name, _list_items(name, value))


class _ItemKey(NamedTuple):
    image_id: str
    is_index: bool  # True in a list, and False in a dict.

    def __str__(self) -> str:
        return f"[{self.image_id if self.is_index else format_value(self.image_id)}]"


def _list_items(name: str, value: object) -> dict[_ItemKey, Any]:
    if isinstance(value, Image.Image):
        value = [value]
    if isinstance(value, Mapping):
        items = {_ItemKey(str(key), False): item for key, item in value.items()}
        if len(items) < len(value):
            raise OptionError(f"{name} has keys that are equal as text, such as 1 and '1'; expected distinct image ids")
    elif isinstance(value, Iterable) and not (isinstance(value, bytes) or _is_table(value)):
        items = {_ItemKey(str(index), True): item for index, item in enumerate(value)}
    else:
        raise create_type_error(name, value, "a path, a PIL image, or a list or a dict of images or of feature arrays")
    if not items:
        raise OptionError(f"{name} is empty; expected at least one image")
    return items


def _convert_items(name: str, items: dict[_ItemKey, Any]) -> ImageSet:
    if all(key.is_index and isinstance(item, str | PathLike) for key, item in items.items()):
        return find_images(*map(Path, items.values()))
    return ImageSet({key.image_id: _convert_image(f"{name}{key}", item) for key, item in items.items()}, Path(name))


def _convert_image(name: str, value: object) -> ImageFile:
    if isinstance(value, str | PathLike):
        return Path(value)
    if not isinstance(value, Image.Image):
        raise create_type_error(name, value, "a path or a PIL image")
    image = MemoryImage(name, value)
    try:
        value.load()  # Loading is not thread-safe, so it cannot be left to the extraction threads.
    except Exception as error:  # Pillow's decoders raise many types.
        raise OptionError(str(create_read_error(image, error))) from error
    return image


def _is_array(value: object) -> bool:
    # A pandas Series has `__array__` too, and may hold paths.
    return hasattr(value, "__array__") and getattr(value, "ndim", 0) > 1 and not _is_table(value)


def _is_table(value: object) -> bool:
    return hasattr(value, "columns")


def _convert_arrays(name: str, key: _ItemKey, value: Any) -> ImageFeatures:
    """Convert one image's features, or a dict of them with its boxes, size and labels."""
    members = value if isinstance(value, Mapping) else {ArrayName.FEATURES: value}
    if ArrayName.FEATURES not in members or not set(members) <= set(_ARRAY_KEYS):
        raise OptionError(
            f"{name}{key} has the keys {format_value(list(members))}; "
            "expected features, and optionally boxes, size and labels"
        )
    try:
        arrays = {ArrayName(member): np.asarray(array) for member, array in members.items() if array is not None}
        if ArrayName.FEATURES in arrays and arrays[ArrayName.FEATURES].dtype == np.uint8:
            raise RowError("its type is uint8; if it holds pixels, pass PIL.Image.fromarray(array)")
        return ImageFeatures.from_arrays(key.image_id, arrays, None)
    except (RowError, TypeError, ValueError, RuntimeError) as error:
        raise OptionError(f"{name}{key} is not valid as region features: {error}") from error
