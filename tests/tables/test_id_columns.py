import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from compro_cli.errors import ComproError
from compro_cli.tables.id_columns import open_control_table
from tests.cli import format_json_lines


@pytest.fixture(params=["parquet", "csv", "jsonl", "memory"])
def store_row(request, tmp_path):
    def store(row):
        table = pa.Table.from_pylist([row])
        path = tmp_path / f"table.{request.param}"
        match request.param:
            case "parquet":
                pq.write_table(table, path)
            case "csv":
                pyarrow.csv.write_csv(table, path)
            case "jsonl":
                path.write_text(format_json_lines([row]))
        return table if request.param == "memory" else path

    return store


@pytest.mark.parametrize(
    ("row", "id_column", "expected"),
    [
        ({"File Name": "a.jpg"}, None, {"image_id": "a.jpg", "File Name": "a.jpg"}),
        ({"file_name": "a.jpg", "image_id": "b"}, None, {"file_name": "a.jpg", "image_id": "b"}),
        ({"key": "007", "image_id": "b"}, "Key", {"image_id": "007", "key": "007", "input_image_id": "b"}),
        ({"image_id": "b"}, "image_id", {"image_id": "b"}),
    ],
)
def test_open_control_table_copies_id_column(store_row, row, id_column, expected):
    with open_control_table(store_row(row), id_column) as table:
        (chunk,) = table.iterate_chunks()
        assert chunk.to_records() == [expected]
        assert table.schema.names == list(expected)


def test_open_control_table_names_missing_id_column(store_row):
    with (
        pytest.raises(ComproError, match=r"no (key column|header line with the column key)"),
        open_control_table(store_row({"image_id": "a"}), "key"),
    ):
        pass


def test_row_without_id_column_does_not_use_image_id(tmp_path):
    path = tmp_path / "table.jsonl"
    path.write_text(format_json_lines([{"key": "a"}, {"image_id": "b"}]))
    with open_control_table(path, "key") as table:
        valid_row, invalid_row = table.iterate_cells({"image_id"})
    assert valid_row == {"image_id": "a"}
    assert "key is missing" in str(invalid_row)
