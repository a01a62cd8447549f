"""Arrow types for rows that were parsed from text."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError)
_MAX_TYPE_DEPTH = 32  # Arrow reads at most 100 levels of a Parquet schema, in which a list takes two.


def infer_schema(iterate_batches: Callable[[], Iterable[list[dict[str, Any]]]]) -> pa.Schema:
    """Return the schema of the records from `iterate_batches`, which is called once for each of two passes.

    A column whose values have no lossless common type is a string column.
    """
    column_types: dict[str, pa.DataType] = {}
    for records in iterate_batches():
        for name in dict.fromkeys(name for record in records for name in record):
            values = [record.get(name) for record in records]
            column_types[name] = _promote_type(column_types.get(name, pa.null()), values)
    column_types = {name: type if _is_storable(type) else pa.string() for name, type in column_types.items()}
    # A promoted type may not represent every value: 0.5 promotes int64 to float64, which lacks 2**53 + 1 and true.
    for records in iterate_batches():
        for name, column_type in column_types.items():
            if column_type != pa.string() and not _is_lossless([record.get(name) for record in records], column_type):
                column_types[name] = pa.string()
    return pa.schema(column_types or {"image_id": pa.string()})


def _promote_type(column_type: pa.DataType, values: list[Any]) -> pa.DataType:
    """Return the common type of `column_type` and `values`, or the string type if there is none."""
    try:
        value_type = pa.array(values).type
        schemas = [pa.schema({"": column_type}), pa.schema({"": value_type})]
        (common_type,) = pa.unify_schemas(schemas, promote_options="permissive").types
    except _CONVERSION_ERRORS:
        return pa.string()
    return common_type


def _is_storable(data_type: pa.DataType, depth: int = 0) -> bool:
    """Return whether Parquet can store `data_type`: it has no struct without fields, and is not nested too deeply."""
    if depth > _MAX_TYPE_DEPTH or data_type == pa.struct([]):
        return False
    return all(_is_storable(data_type.field(index).type, depth + 1) for index in range(data_type.num_fields))


def _is_lossless(values: list[Any], column_type: pa.DataType) -> bool:
    try:
        return _is_same_value(values, pa.array(values, column_type).to_pylist())
    except _CONVERSION_ERRORS:
        return False


def _is_same_value(value: Any, stored_value: Any) -> bool:
    """Return whether `stored_value` has the JSON type of `value` at every depth. Arrow itself checks number ranges."""
    if isinstance(value, list):
        return isinstance(stored_value, list) and all(map(_is_same_value, value, stored_value))
    if isinstance(value, dict):
        return isinstance(stored_value, dict) and all(
            _is_same_value(value[key], stored_value.get(key)) for key in value
        )
    return type(value) is type(stored_value) or (type(value) is int and type(stored_value) is float)


def build_column_array(values: list[Any], column_type: pa.DataType) -> pa.Array:
    """Convert `values` to an array of `column_type`. In a string column, other values are encoded as JSON."""
    if column_type == pa.string():
        values = [value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False) for value in values]
    return pa.array(values, column_type)
