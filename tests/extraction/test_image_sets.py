import gzip
import io
import sys
import tarfile

import pytest

from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.image_sets import contains_images, find_images
from compro_cli.extraction.images import read_image
from compro_cli.storage.files import STDIO
from tests.stub_extraction import encode_image, write_images, write_tar


def read_red_values(images):
    return {image_id: read_image(file).pixels.getpixel((0, 0))[0] for image_id, file in images.items()}


def test_find_images_skips_hidden_and_other_files(tmp_path):
    write_images(tmp_path, "a.JPG", "._a.JPG", "notes.txt", "b.2.png")
    assert list(find_images(tmp_path)) == ["a", "b.2"]


def test_find_images_reads_path_list(tmp_path):
    (tmp_path / "list.txt").write_text('pets/cat.png\r\n\r\n"../my dog.jpg"\r\n', encoding="utf-8-sig")
    assert find_images(tmp_path / "list.txt") == {
        "pets/cat": tmp_path / "pets/cat.png",
        "my dog": tmp_path / "../my dog.jpg",
    }


def test_find_images_reads_standard_input(tmp_path, monkeypatch):
    write_images(tmp_path, "pets/cat.png")
    write_tar(tmp_path / "0.tar", {"dog.png": encode_image(5)})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"./pets/cat.png\n0.tar\n")))
    assert read_red_values(find_images(STDIO)) == {"pets/cat": 0, "dog": 5}


def test_find_images_names_several_paths_from_their_common_directory(tmp_path):
    first, second, third = write_images(tmp_path, "x/b.png", "x/a.png", "y/a.png")
    assert find_images(first, second, first).derive_file_names() == {"b": "b.png", "a": "a.png"}
    assert find_images(second, third.parent).derive_file_names() == {"x/a": "x/a.png", "y/a": "y/a.png"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["missing"], "missing does not exist"),
        (["."], "have the same image_id 'a'"),
        (["a.png", "a.txt"], "a.txt is one of several input paths"),
        (["0.tar.gz"], "decompress it"),
    ],
)
def test_find_images_rejects_invalid_paths(tmp_path, names, message):
    write_images(tmp_path, "a.JPG", "a.png", "a.txt", "0.tar.gz")
    with pytest.raises(ComproError, match=message):
        find_images(*(tmp_path / name for name in names))


def test_directory_prefers_images_or_features_to_tar_files(tmp_path):
    write_tar(tmp_path / "backup.tar", {"a.png": encode_image(0), "b.png": encode_image(1)})
    assert list(find_images(tmp_path)) == ["a", "b"]
    write_images(tmp_path, "a.png")
    assert list(find_images(tmp_path)) == ["a"]
    (tmp_path / "old.h5").touch()
    with pytest.raises(ComproError, match=r"is ambiguous.*old\.h5"):
        contains_images(tmp_path)
    (tmp_path / "a.png").unlink()
    assert not contains_images(tmp_path)


@pytest.mark.slow
def test_tar_ids_equal_webdataset_keys(tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%05d.tar"), maxcount=2) as writer:
        for red, key in enumerate(["000000001", "v1.0/caf\u00e9", "x" * 200]):
            writer.write({"__key__": key, "input.png": encode_image(red), "txt": "a caption", "json": {}})
    samples = webdataset.WebDataset(sorted(map(str, tmp_path.iterdir())), shardshuffle=False).decode("pil")
    expected = {sample["__key__"]: sample["input.png"].getpixel((0, 0))[0] for sample in samples}
    assert len(expected) == 3
    assert read_red_values(find_images(tmp_path)) == expected


def test_tar_keeps_every_image_of_a_sample(tmp_path):
    names = ["./a.png", "./a.depth.png", "./._a.png"]
    path = write_tar(tmp_path / "0.tar", {name: encode_image(red) for red, name in enumerate(names)})
    assert read_red_values(find_images(path)) == {"a": 0, "a.depth": 1}


def test_tar_resolves_hard_links_but_not_symlinks(tmp_path):
    (target_path,) = write_images(tmp_path, "outside.png")
    path = write_tar(tmp_path / "0.tar", {"a.png": encode_image(3)})
    with tarfile.open(path, "a") as archive:
        for name, type, target in (("b.png", tarfile.LNKTYPE, "a.png"), ("c.png", tarfile.SYMTYPE, str(target_path))):
            header = tarfile.TarInfo(name)
            header.type = type
            header.linkname = target
            archive.addfile(header)
    images = find_images(path)
    assert read_image(images["b"]) == read_image(images["a"])
    with pytest.raises(RowError, match=r"c\.png in .*0\.tar cannot be read"):
        read_image(images["c"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:600],
        lambda data: data[:1024],
        lambda data: data[:1024] + b"x" + data[1025:],
        gzip.compress,
    ],
    ids=["empty", "cut in a member", "cut between members", "corrupt header", "compressed"],
)
def test_damaged_tar_is_rejected(tmp_path, damage):
    path = write_tar(tmp_path / "0.tar", {"a.png": encode_image(0), "b.png": encode_image(1)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ComproError, match="truncated, corrupt or compressed"):
        find_images(path)
