import errno
import fcntl
import os
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest

from compro_cli.errors import ComproError
from compro_cli.storage.journal import open_journal
from compro_cli.storage.resumable import open_resumable_output


def run_interrupted_job(output_path, fingerprint, payloads):
    with pytest.raises(KeyboardInterrupt), open_resumable_output(output_path, fingerprint, "rows") as output:
        output.journal.write_payloads(payloads)
        raise KeyboardInterrupt


def test_resumable_output_resumes_only_with_same_fingerprint(tmp_path):
    output_path = tmp_path / "output"
    run_interrupted_job(output_path, {"beams": 5}, {1: b"b"})
    assert not output_path.exists()
    with (
        pytest.raises(ComproError, match=r"beams \(was 5, now 3\)"),
        open_resumable_output(output_path, {"beams": 3}, "rows"),
    ):
        pass
    with open_resumable_output(output_path, {"beams": 5}, "rows") as output:
        assert output.journal.read_range(0, 1) == {1: b"b"}
        output.journal.write_payloads({0: b"a"})
        output.path.write_bytes(b"".join(output.journal.iterate_payloads()))
    assert list(tmp_path.iterdir()) == [output_path]
    assert output_path.read_bytes() == b"ab"


def test_resumable_output_deletes_empty_journal(tmp_path):
    run_interrupted_job(tmp_path / "output", {"beams": 5}, {})
    assert list(tmp_path.iterdir()) == []


def mock_flock_error(monkeypatch, error_number):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(error_number, os.strerror(error_number))))


@pytest.mark.filterwarnings("ignore:flock")
def test_resumable_output_works_without_flock(tmp_path, monkeypatch):
    mock_flock_error(monkeypatch, errno.ENOSYS)
    output_path = tmp_path / "output"
    run_interrupted_job(output_path, {}, {0: b"a"})
    with open_resumable_output(output_path, {}, "rows") as output:
        with pytest.raises(ComproError, match="another run"), open_resumable_output(output_path, {}, "rows"):
            pass
        output.path.write_bytes(b"".join(output.journal.iterate_payloads()))
    assert list(tmp_path.iterdir()) == [output_path]
    assert output_path.read_bytes() == b"a"


def test_resumable_output_names_lock_error(tmp_path, monkeypatch):
    mock_flock_error(monkeypatch, errno.ENOLCK)
    with (
        pytest.raises(ComproError, match=r"cannot lock .*No locks available"),
        open_resumable_output(tmp_path / "output", {}, "rows"),
    ):
        pass


def test_journal_takes_no_lock(tmp_path):
    path = tmp_path / "journal #1?"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN EXCLUSIVE")  # Any attempt to lock the file now fails.
        with open_journal(path) as journal:
            journal.write_payloads({0: b"a"})
            assert journal.read_range(0, 0) == {0: b"a"}
            assert path.with_name(f"{path.name}-wal").exists()


def test_journal_names_corrupt_file(tmp_path):
    (tmp_path / "journal").write_bytes(b"corrupt" * 100)
    with pytest.raises(ComproError, match=r"not a database\. Delete it"), open_journal(tmp_path / "journal"):
        pass
