import resource
import stat

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from compro_cli.errors import ComproError
from compro_cli.storage.staging import open_staging_directory


def test_staging_directory_rejects_concurrent_writer(tmp_path):
    output_path = tmp_path / "output"
    with open_staging_directory(output_path) as staging:
        staging.output_path.write_text("complete")
        with pytest.raises(ComproError, match="another run is writing"), open_staging_directory(output_path):
            pass
    assert list(tmp_path.rglob("*")) == [output_path]
    assert output_path.read_text() == "complete"


def test_staging_directory_preserves_user_files_at_its_path(tmp_path):
    user_directory = tmp_path / "output.partial"
    user_directory.mkdir()
    (user_directory / "notes").touch()
    with pytest.raises(ComproError, match="compro did not write"), open_staging_directory(tmp_path / "output"):
        pass
    assert sorted(tmp_path.rglob("*")) == [user_directory, user_directory / "notes"]


@pytest.mark.parametrize("existed", [False, True])
def test_staging_directory_keeps_both_files_if_output_changes(tmp_path, existed):
    output_path = tmp_path / "output.csv"
    if existed:
        output_path.write_text("old")
    with (
        pytest.raises(ComproError, match="created or modified during this run") as error,
        open_staging_directory(output_path, overwrite=True) as staging,
    ):
        staging.output_path.write_text("result")
        output_path.write_text("concurrent")
    assert output_path.read_text() == "concurrent"
    assert staging.output_path.read_text() == "result"
    assert str(staging.output_path) in str(error.value)

    with open_staging_directory(output_path, overwrite=True) as staging:
        staging.output_path.write_text("rerun")
    assert list(tmp_path.iterdir()) == [output_path]
    assert output_path.read_text() == "rerun"


def test_staging_directory_keeps_existing_file_without_overwrite(tmp_path):
    output_path = tmp_path / "output"
    output_path.write_text("created after validation")
    with (
        pytest.raises(ComproError, match="is not replaced"),
        open_staging_directory(output_path, overwrite=False) as staging,
    ):
        staging.output_path.write_text("result")
    assert output_path.read_text() == "created after validation"
    assert staging.output_path.read_text() == "result"


def test_staging_directory_moves_no_file_if_one_conflicts(tmp_path):
    output_directory = tmp_path / "output"
    with pytest.raises(ComproError, match="second was created"), open_staging_directory(output_directory) as staging:
        staging.output_path.mkdir()
        (staging.output_path / "first").touch()
        (staging.output_path / "second").touch()
        output_directory.mkdir()
        (output_directory / "second").write_text("concurrent")
    assert {path.name: path.read_text() for path in output_directory.iterdir()} == {"second": "concurrent"}


def test_staging_directory_preserves_mode_of_replaced_file(tmp_path):
    output_path = tmp_path / "output"
    output_path.touch(0o600)
    with open_staging_directory(output_path, overwrite=True) as staging:
        staging.output_path.write_text("private")
        assert stat.S_IMODE(staging.output_path.parent.stat().st_mode) == 0o700
    assert output_path.read_text() == "private"
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "write_content",
    [
        lambda path: path.write_bytes(bytes(100_000)),
        lambda path: np.zeros(100_000).tofile(path),
        lambda path: np.zeros((100, 100)).T.tofile(path),
        lambda path: safetensors.numpy.save_file({"weights": np.zeros(100_000)}, path),
        lambda path: pq.write_table(pa.table({"index": np.arange(100_000)}), path),
    ],
    ids=["python", "numpy", "numpy_transposed", "safetensors", "arrow"],
)
def test_staging_directory_names_full_disk(tmp_path, write_content):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        pytest.raises(ComproError, match=r"cannot write .*output: the disk is full"),
        open_staging_directory(tmp_path / "output") as staging,
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, original_limits[1]))
        try:
            write_content(staging.output_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert list(tmp_path.iterdir()) == []


def test_staging_directory_propagates_other_errors(tmp_path):
    with pytest.raises(FileNotFoundError), open_staging_directory(tmp_path / "output"):
        (tmp_path / "input").read_bytes()
