import pyarrow as pa
import pytest

from compro_cli.tables.chunk import Chunk

RECORDS = [{"image_id": name} for name in "abc"]


@pytest.mark.parametrize("offsets", [[0, 0, 2], [0, 0, 1, 1, 2, 2], [2, 1, 0], [0, 1, 2], []])
@pytest.mark.parametrize(
    "rows",
    [RECORDS, pa.RecordBatch.from_pylist(RECORDS, pa.schema({"image_id": pa.string_view()}))],
    ids=["records", "arrow"],
)
def test_select_rows_keeps_order_and_repeats(rows, offsets):
    chunk = Chunk(range(10, 13), rows).select_rows(offsets)
    assert list(chunk.row_indices) == [10 + offset for offset in offsets]
    assert chunk.to_records() == [RECORDS[offset] for offset in offsets]
