"""Ids, controls and pass-through values survive every pair of input and output formats."""

import json
from itertools import product

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from compro_cli.tables.cells import get_cell, parse_image_id, parse_integer_cell, parse_list_cell
from compro_cli.tables.formats import infer_table_format
from compro_cli.tables.readers import open_table
from compro_cli.tables.writers import open_writer

SUFFIXES = [".parquet", ".jsonl", ".json", ".csv", ".tsv"]
SPECIAL_TEXTS = ["NA", "null", "-", "[]", "'=1", "''-a", "'-1", "-0xA", "-1.5e-03", "007", "1e3", " a", '"', "a\tb\nc"]
TEXTS = st.sampled_from(SPECIAL_TEXTS) | st.text("a1 '\",;|\t\r\n=-@\\[é\u2028\ufeff\0😀", min_size=1, max_size=6)
NON_BLANK_TEXTS = TEXTS.filter(str.strip)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.sampled_from("ab"), children),
    max_leaves=4,
)
ROWS = st.fixed_dictionaries(
    {
        "image_id": NON_BLANK_TEXTS | st.integers(),
        "prefix": st.none() | NON_BLANK_TEXTS,
        "max_chars": st.none() | st.integers(1, 100),
        "mention": st.lists(st.none() | TEXTS, max_size=2),
        "banned_words": st.lists(TEXTS, max_size=2),
        "=note, 1": st.none() | TEXTS,
        "value": JSON_VALUES,
    }
)


def convert_table(input_path, suffix):
    output_path = input_path.with_name(f"{input_path.name}{suffix}")
    output_format = infer_table_format(output_path)
    result_schema = pa.schema({f"result{len(output_path.suffixes)}": pa.int32()})
    with open_table(input_path) as table, open_writer(output_path, output_format, table, result_schema, {}) as writer:
        for chunk in table.iterate_chunks(2):
            writer.write_chunk(chunk, [{}] * len(chunk))
    return output_path


def is_same_value(actual, expected):
    """Compare JSON values. A column that cannot hold `expected` holds its JSON text, and a struct has every key."""
    if isinstance(actual, str) and not isinstance(expected, str):
        actual = json.loads(actual)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_same_value, actual, expected))
    if isinstance(expected, dict):
        return all(is_same_value(actual.get(key), expected.get(key)) for key in actual | expected)
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


def build_example_row(text):
    row = dict.fromkeys(["image_id", "prefix", "=note, 1", "value"], text)
    return row | {"max_chars": None, "mention": [None, text, ""], "banned_words": [text]}


@pytest.mark.parametrize(("input_suffix", "output_suffix"), [*product(SUFFIXES, repeat=2), (".csv.gz", ".json.gz")])
@settings(max_examples=12)
@given(rows=st.lists(ROWS, min_size=1, max_size=4))
@example(rows=list(map(build_example_row, SPECIAL_TEXTS)))
def test_values_survive_round_trip(tmp_path_factory, input_suffix, output_suffix, rows):
    source_path = tmp_path_factory.mktemp("tables") / "source.jsonl"
    source_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with open_table(convert_table(convert_table(source_path, input_suffix), output_suffix)) as table:
        records = [record for chunk in table.iterate_chunks() for record in chunk.to_records()]
    for record, row in zip(records, rows, strict=True):
        assert parse_image_id(record) == str(row["image_id"])
        assert get_cell(record, "prefix") == (row["prefix"] and row["prefix"].strip())
        assert parse_integer_cell(record, "max_chars", 1, 100) == row["max_chars"]
        assert parse_list_cell(record, "mention") == row["mention"]
        assert parse_list_cell(record, "banned_words") == row["banned_words"]
        assert record["=note, 1"] == row["=note, 1"]
        assert is_same_value(record["value"], row["value"])
