import csv
import datetime
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from compro_cli.tables.formats import TableFormat, infer_table_format
from compro_cli.tables.readers import ArrowTable, open_table
from compro_cli.tables.writers import open_writer

RESULT_SCHEMA = pa.schema({"caption": pa.string(), "error": pa.string()})


def copy_with_captions(input_path, output_path):
    """Write each row of `input_path` to `output_path` with a constant caption, and return `output_path`."""
    output_format = infer_table_format(output_path)
    with open_table(input_path) as table, open_writer(output_path, output_format, table, RESULT_SCHEMA, {}) as writer:
        for chunk in table.iterate_chunks(1):
            writer.write_chunk(chunk, [{"caption": "A cat"}])
    return output_path


def test_writers_preserve_parquet_columns(tmp_path, caplog):
    input_path = tmp_path / "input.parquet"
    columns = {
        "image_id": pa.array(["a", "b"], pa.large_string()),
        "tense": pa.array(["v", None]).dictionary_encode(),
        "timestamp": pa.array([1, 2], pa.timestamp("ns")),
        "date": [datetime.date(2020, 1, 2), None],
        "weights": [[float("nan")], [1.5]],
        "caption": ["first", "second"],
    }
    pq.write_table(pa.table(columns), input_path)

    output_table = pq.read_table(copy_with_captions(input_path, tmp_path / "output.parquet"))
    assert output_table.schema.types[: len(columns)] == pq.read_schema(input_path).types
    assert output_table["input_caption"].to_pylist() == ["first", "second"]
    assert output_table["caption"].to_pylist() == ["A cat", "A cat"]
    assert "caption is renamed to input_caption" in caplog.text

    first_row = json.loads(copy_with_captions(input_path, tmp_path / "output.jsonl").read_text().splitlines()[0])
    assert first_row["date"] == "2020-01-02"
    assert first_row["weights"] == [None]
    assert first_row["timestamp"].endswith(".000000001")


def test_parquet_writer_infers_lossless_types_from_jsonl(tmp_path):
    rows = [
        {"image_id": 1, "score": 1, "regions": [1], "large": 2**53 + 1},
        {"image_id": "b", "score": 0.5, "regions": [[1, 2]], "sparse": {"a": 1}, "large": 0.5, "empty": {}},
    ]
    input_path = tmp_path / "input.jsonl"
    input_path.write_text("\n".join(map(json.dumps, rows)))
    output_table = pq.read_table(copy_with_captions(input_path, tmp_path / "output.parquet"))
    assert output_table.drop_columns(RESULT_SCHEMA.names).to_pydict() == {
        "image_id": ["1", "b"],
        "score": [1.0, 0.5],
        "regions": ["[1]", "[[1, 2]]"],
        "large": ["9007199254740993", "0.5"],
        "sparse": [None, {"a": 1}],
        "empty": [None, "{}"],
    }


def test_csv_writer_escapes_formulas(tmp_path):
    input_path = tmp_path / "input.jsonl"
    input_path.write_text('{"image_id": "=cmd()", "@x": "-1.5e-03", "n": -2, "s": " +1+A1"}')
    with copy_with_captions(input_path, tmp_path / "output.csv").open(newline="") as file:
        header, row = csv.reader(file)
    assert header[:2] == ["image_id", "'@x"]
    assert row[:4] == ["'=cmd()", "-1.5e-03", "-2", "' +1+A1"]


@pytest.mark.parametrize(
    "values",
    [[1.5, True], [[1.5], [True]], [{"a": 1.5}, {"a": True}], [json.loads("[" * 50 + "1" + "]" * 50)]],
    ids=["boolean", "boolean_in_list", "boolean_in_object", "deep_list"],
)
def test_parquet_writer_stores_unrepresentable_column_as_json(tmp_path, values):
    input_path = tmp_path / "input.jsonl"
    input_path.write_text("\n".join(json.dumps({"image_id": "a", "value": value}) for value in values))
    output_table = pq.read_table(copy_with_captions(input_path, tmp_path / "output.parquet"))
    assert output_table["value"].to_pylist() == list(map(json.dumps, values))


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([253402300799000], pa.timestamp("ms", "Europe/Berlin")), "9999-12-31 23:59:59.000+00:00"),
        (pa.array([0], pa.timestamp("ms", "Europe/Berlin")), "1970-01-01 01:00:00+01:00"),
        (pa.array([2932897], pa.date32()), "10000-01-01"),
        (pa.array([2**62], pa.duration("s")), f"{2**62} s"),
        (pa.array([[1, None]], pa.large_list(pa.timestamp("ns"))), ["1970-01-01 00:00:00.000000001", None]),
        (pa.array([{"to": 2932897}], pa.struct({"to": pa.date32()})), {"to": "10000-01-01"}),
        (pa.array([[("to", 2932897)]], pa.map_(pa.string(), pa.date32())), [["to", "10000-01-01"]]),
        (pa.array([[float("-inf")]]), ["-Infinity"]),
        (pa.array([b"a"]), "YQ=="),
    ],
)
def test_json_writer_converts_arrow_value(tmp_path, array, expected):
    pq.write_table(pa.table({"image_id": [b"a"], "value": array}), tmp_path / "input.parquet")
    output_path = copy_with_captions(tmp_path / "input.parquet", tmp_path / "output.json")
    assert json.loads(output_path.read_text()) == [
        {"image_id": "a", "value": expected, "caption": "A cat", "error": None}
    ]


def test_json_writer_closes_array_only_on_success(capsysbinary):
    table = ArrowTable(pa.table({"image_id": ["a"]}))
    with open_writer(None, TableFormat.JSON, table, RESULT_SCHEMA, {}):
        pass
    assert json.loads(capsysbinary.readouterr().out) == []
    with pytest.raises(KeyboardInterrupt), open_writer(None, TableFormat.JSON, table, RESULT_SCHEMA, {}):
        raise KeyboardInterrupt
    assert capsysbinary.readouterr().out == b"["


def test_tsv_writer_writes_tabs_in_gzip(tmp_path):
    (tmp_path / "input.csv").write_text("image_id,Caption\na,first\n")
    output_path = copy_with_captions(tmp_path / "input.csv", tmp_path / "output.tsv.gz")
    expected = b"image_id\tinput_Caption\tcaption\terror\r\na\tfirst\tA cat\t\r\n"
    assert gzip.decompress(output_path.read_bytes()) == expected
