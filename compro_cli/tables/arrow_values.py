"""Conversion of Arrow arrays to Python values, including the dates and times that `datetime` cannot represent."""

from typing import Any

import numpy as np
import pyarrow as pa


def convert_array(array: pa.Array) -> list[Any]:
    """Return the values of `array`, as `to_pylist` does, but with each temporal value as text, at any depth."""
    return list(map(_convert_scalar, array)) if _has_temporal_type(array.type) else array.to_pylist()


def _has_temporal_type(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _has_temporal_type(data_type.value_type)
    child_types = (data_type.field(index).type for index in range(data_type.num_fields))
    return pa.types.is_temporal(data_type) or any(map(_has_temporal_type, child_types))


def _convert_scalar(scalar: pa.Scalar) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.DictionaryScalar):
        return _convert_scalar(scalar.value)
    if isinstance(scalar, pa.MapScalar):
        return [tuple(entry.values()) for entry in convert_array(scalar.values)]
    if isinstance(scalar, pa.ListScalar):
        return convert_array(scalar.values)
    if isinstance(scalar, pa.StructScalar):
        return {name: _convert_scalar(value) for name, value in scalar.items()}
    return _format_temporal(scalar) if pa.types.is_temporal(scalar.type) else scalar.as_py()


def _format_temporal(scalar: pa.Scalar) -> str:
    unit = getattr(scalar.type, "unit", None)
    try:
        # `datetime` has no nanoseconds, which pandas writes.
        return str(scalar.cast(pa.string()) if unit == "ns" else scalar.as_py())
    except (OverflowError, ValueError):
        # The year is outside 1 to 9999, or the time zone is unknown. numpy formats every 64-bit value.
        if pa.types.is_duration(scalar.type) or pa.types.is_time(scalar.type):
            return f"{scalar.value} {unit}"
        instant = np.datetime64(scalar.value, unit or ("D" if pa.types.is_date32(scalar.type) else "ms"))
        utc_offset = "+00:00" if getattr(scalar.type, "tz", None) else ""
        return str(instant).replace("T", " ") + utc_offset
