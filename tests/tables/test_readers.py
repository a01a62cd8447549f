import datetime
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from compro_cli.errors import ComproError, RowError
from compro_cli.tables.cells import parse_image_id
from compro_cli.tables.readers import open_table


def read_cells(path, columns=("image_id", "tense", "max_words")):
    with open_table(path) as table:
        return list(table.iterate_cells(columns))


def parse_text_table(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return read_cells(path)


@pytest.mark.parametrize(
    "text",
    [
        "image_id,tense,max_words\n000123,v,\n12e3,,8\n",
        "\ufeffimage_id,tense,max_words\r\n000123,v,\r\n12e3,,8",
        "image_id;tense;max_words\n000123;v;\n;;\n\n12e3;;8\n",
        'My controls,,\n\n"Image ID", Tense ,Max Words,,\n000123,v\n12e3,,8,,\n',
        'note\timage_id\ttense\tmax_words\n"two\nlines"\t000123\tv\t\n\t12e3\t\t8\n',
    ],
    ids=["comma", "byte_order_mark", "semicolon", "preamble", "tab"],
)
def test_csv_reader_detects_dialect(tmp_path, text):
    expected = [{"image_id": "000123", "tense": "v"}, {"image_id": "12e3", "max_words": "8"}]
    assert parse_text_table(tmp_path / "table.csv", text) == expected


def test_csv_reader_reports_row_with_extra_cells(tmp_path):
    invalid_row, valid_row = parse_text_table(tmp_path / "table.csv", "title\nimage_id,regions\na,[1, 2]\nb,1")
    assert isinstance(invalid_row, RowError)
    assert "line 3 has 3 cells; expected 2" in str(invalid_row)
    assert valid_row == {"image_id": "b"}


def test_jsonl_reader_preserves_index_of_invalid_row(tmp_path):
    text = '{"image_id": 1}\n\n{"image_id": \n[3]\n{"image_id": "b", "Tense": "v"}\n{"tense": "v", "Tense": "v-ed"}'
    rows = parse_text_table(tmp_path / "table.jsonl", text)
    assert [isinstance(row, RowError) for row in rows] == [False, True, True, False, True]
    assert rows[0] == {"image_id": 1}
    assert "line 3 is not valid JSON" in str(rows[1])
    assert "line 4 is not a JSON object" in str(rows[2])
    assert rows[3] == {"image_id": "b", "tense": "v"}
    assert "two columns set tense" in str(rows[4])


@pytest.mark.parametrize(
    ("file_name", "text", "encoding", "message"),
    [
        ("table.csv", "id,tense\na,v\n", "utf-8", "no header line with the column image_id"),
        ("table.csv", "image_id\ncafé\n", "cp1252", "save it as UTF-8"),
        ("table.csv", 'image_id\n"a\nb\n', "utf-8", "quotation marks"),
        ("table.csv", "image_id,a,a\n1,2,3\n", "utf-8", "two columns named 'a'"),
        ("table.jsonl", '{"id": 1}\n', "utf-8", r"no image_id column; its columns are \['id'\]"),
        ("table.jsonl", "image_id,tense\n", "utf-8", "no valid row: line 1 is not valid JSON"),
        ("table.json", '{\n"image_id": 1}', "utf-8", "not JSON Lines"),
        ("table.json", '[{"image_id": 1}, {"ima', "utf-8", "not valid JSON after 1 elements"),
        ("table.tsv", 'tense\timage_id\n"v\ta\nv\tb\n12"\tc\n', "utf-8", "line 2: a quotation mark joins"),
        ("table.tsv", 'tense\timage_id\n"v\ta"\n', "utf-8", "line 2: a quotation mark joins"),
        ("table.csv", 'tense,image_id\nv,a\nv,"b\n12",c\n', "utf-8", "line 3: a quotation mark joins"),
        ("table.parquet", "image_id\n", "utf-8", "cannot be read as Parquet"),
        ("table.xlsx", "", "utf-8", "cannot infer the table format"),
    ],
)
def test_open_table_rejects_invalid_file(tmp_path, file_name, text, encoding, message):
    with pytest.raises(ComproError, match=message):
        parse_text_table(tmp_path / file_name, text, encoding)


def test_parquet_reader_unifies_hive_partitions(tmp_path):
    columns_by_path = {
        "tense=be %2B v/part-0.parquet": {"image_id": ["a"], "max_words": pa.array([8], pa.int32())},
        "tense=__HIVE_DEFAULT_PARTITION__/part-0.parquet": {"image_id": ["b"]},
        "tense=v/part-0.parquet": {"max_words": [9.0], "image_id": pa.array(["c"], pa.large_string())},
        "_temporary/part-9.parquet": {"image_id": ["uncommitted"]},
    }
    for relative_path, columns in columns_by_path.items():
        (tmp_path / relative_path).parent.mkdir()
        pq.write_table(pa.table(columns), tmp_path / relative_path)
    (tmp_path / "_SUCCESS").touch()
    assert read_cells(tmp_path) == [
        {"image_id": "b"},
        {"image_id": "a", "tense": "be + v", "max_words": 8},
        {"image_id": "c", "tense": "v", "max_words": 9},
    ]


def test_parquet_reader_keeps_numeric_partition_value_as_string(tmp_path):
    (tmp_path / "image_id=007").mkdir()
    pq.write_table(pa.table({"tense": ["v"]}), tmp_path / "image_id=007" / "part-0.parquet")
    assert read_cells(tmp_path) == [{"image_id": "007", "tense": "v"}]


def test_parquet_reader_converts_dataframe_types(tmp_path):
    columns = {
        "image_id": [7.0, float("nan")],
        "tense": pa.array(["v", None], pa.large_string()).dictionary_encode(),
        "regions": pa.array([[[1]], None], pa.large_list(pa.large_list(pa.uint8()))),
    }
    pq.write_table(pa.table(columns), tmp_path / "table.parquet")
    valid_row, null_row = read_cells(tmp_path / "table.parquet", columns)
    assert parse_image_id(valid_row) == "7"
    assert valid_row["tense"] == "v"
    assert valid_row["regions"] == [[1]]
    with pytest.raises(RowError, match="image_id is missing"):
        parse_image_id(null_row)


def test_parquet_reader_reads_parts_without_suffix_in_numeric_order(tmp_path):
    for index, name in enumerate(["000000_0", "part.2", "part.10", "part.11.parquet.gzip", "part.11.parquet.bak"]):
        pq.write_table(pa.table({"image_id": [index]}), tmp_path / name)
    (tmp_path / "README").write_text("not a part")
    assert read_cells(tmp_path) == [{"image_id": index} for index in range(4)]


@pytest.mark.parametrize("relative_path", ["", "table", "table/tense=v"])
def test_parquet_reader_rejects_delta_lake_table(tmp_path, relative_path):
    (tmp_path / "table" / "_delta_log").mkdir(parents=True)
    (tmp_path / "table" / "tense=v").mkdir()
    pq.write_table(pa.table({"image_id": ["deleted"]}), tmp_path / "table" / "tense=v" / "part-0.parquet")
    with pytest.raises(ComproError, match="has _delta_log"):
        read_cells(tmp_path / relative_path)


def test_parquet_reader_keeps_distant_int96_timestamp(tmp_path):
    table = pa.table({"image_id": ["a"], "valid_to": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "table.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_cells(tmp_path / "table.parquet", ["valid_to"]) == [{"valid_to": "9999-12-31 00:00:00"}]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("table.json", '\ufeff [\n{"image_id": "a", "max_words": 8.5},\n{"image_id": "b"}]'),
        ("table.json", '{"image_id": "a", "max_words": 8.5}\n{"image_id": "b"}\n'),
        ("table.tsv", "image_id\tmax_words\na\t8.5\nb\t\n"),
        ("table.tsv", "image_id,max_words\r\na,8.5\r\nb,\r\n"),
        ("table.csv", 'image_id, max_words\na, "8.5"\nimage_id, max_words\nb,\n'),
        ("table.csv", 'image_id;"x,y,z,w";max_words\na;;8.5\nb;;\n'),
    ],
    ids=["array", "lines_in_json", "tabs", "commas_in_tsv", "repeated_header", "commas_in_name"],
)
def test_text_reader_detects_format_from_content(tmp_path, file_name, text, compress):
    path = tmp_path / (file_name if compress is bytes else f"{file_name}.gz")
    path.write_bytes(compress(text.encode()))
    max_words = 8.5 if "json" in file_name else "8.5"
    assert read_cells(path) == [{"image_id": "a", "max_words": max_words}, {"image_id": "b"}]


def test_text_reader_rejects_truncated_gzip(tmp_path):
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(b"image_id\na\n")[:-4])
    with pytest.raises(ComproError, match="truncated or corrupt gzip"):
        read_cells(tmp_path / "table.csv.gz")


@pytest.mark.parametrize("file_name", ["table.json", "table.jsonl"])
def test_json_readers_report_excessive_nesting(tmp_path, file_name):
    lines = ['{"image_id": "a"}', '{"image_id": "b", "value": ' + "[" * 300 + "]" * 300 + "}"]
    text = f"[{','.join(lines)}]" if file_name == "table.json" else "\n".join(lines)
    valid_row, invalid_row = parse_text_table(tmp_path / file_name, text)
    assert valid_row == {"image_id": "a"}
    assert "2 is nested more than 200 levels" in str(invalid_row)
