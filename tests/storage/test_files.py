import os
import sys

import pytest

from compro_cli.errors import ComproError
from compro_cli.storage.files import list_visible_files, read_lines, validate_output_file


def create_files(root, *relative_paths):
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()


def list_relative_paths(root):
    return [path.relative_to(root).as_posix() for path in list_visible_files(root, {".jpg"})]


def test_list_visible_files_follows_each_symlinked_directory_once(tmp_path):
    create_files(tmp_path, "images/z/a.jpg", "disk/b.jpg", "unrelated/c.jpg")
    root = tmp_path / "images"
    targets = {"alias": "z", "first": "../disk", "second": "../disk", "parent": "..", "loop": "loop", "z/root": ".."}
    for name, target in targets.items():
        (root / name).symlink_to(target)
    (tmp_path / "disk" / "cycle").symlink_to(root)
    assert list_relative_paths(root) == ["first/b.jpg", "z/a.jpg"]


def test_list_visible_files_reports_broken_symlinks(tmp_path, caplog):
    (tmp_path / "batch").symlink_to("unmounted")
    (tmp_path / "a.jpg").symlink_to("deleted.jpg")
    assert list_relative_paths(tmp_path) == ["a.jpg"]
    assert "batch is skipped: it is a broken symlink to unmounted" in caplog.text


def test_list_visible_files_raises_for_unreadable_directory(tmp_path, monkeypatch):
    create_files(tmp_path, "private/a.jpg")
    original_scandir = os.scandir

    def scan_directory(path):
        if path.name == "private":
            raise PermissionError(path)
        return original_scandir(path)

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="private"):
        patch.setattr(os, "scandir", scan_directory)
        list_relative_paths(tmp_path)


def test_list_visible_files_sorts_numbers_by_value(tmp_path):
    expected = ["2/a.jpg", "10/a.jpg", "part.02.jpg", "part.2.jpg", "part.10.JPG"]
    create_files(tmp_path, *expected, ".hidden/a.jpg", "out.partial/a.jpg", "notes.txt")
    assert list_relative_paths(tmp_path) == expected


@pytest.mark.parametrize(("stream", "message"), [("stdin", "input"), ("stdout", "output"), ("stderr", "output")])
def test_validate_output_file_rejects_standard_stream(tmp_path, monkeypatch, stream, message):
    path = tmp_path / "log.jsonl"
    with path.open("a+") as file, monkeypatch.context() as patch:
        patch.setattr(sys, stream, file)
        with pytest.raises(ComproError, match=f"standard {message}"):
            validate_output_file(path, overwrite=True)


def test_read_lines_splits_only_at_line_endings(tmp_path):
    path = tmp_path / "ids.txt"
    path.write_bytes("\ufeffa\u2028b\r\n\r\n c \rd\n".encode())
    assert read_lines(path) == ["a\u2028b", "c", "d"]
