"""The images in a WebDataset shard. The `webdataset` package only streams, and extraction needs random access."""

import io
import tarfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from compro_cli.errors import ComproError

TAR_SUFFIX = ".tar"
_MAX_MEMBER_BYTES = 1 << 29


@dataclass(frozen=True, slots=True)
class TarMember:
    """A file in an uncompressed tar archive. It is read in place, and never unpacked."""

    archive_path: Path
    name: str
    offset: int
    size: int

    def open(self, mode: Literal["rb"]) -> io.BytesIO:
        if self.size > _MAX_MEMBER_BYTES:
            raise ValueError(f"it has {self.size:,} bytes; the maximum in a tar file is {_MAX_MEMBER_BYTES:,}")
        with self.archive_path.open(mode) as file:
            file.seek(self.offset)
            return io.BytesIO(file.read(self.size))

    def __str__(self) -> str:
        return f"{self.name} in {self.archive_path}"


def list_tar_images(archive_path: Path, image_suffixes: set[str]) -> list[tuple[str, TarMember]]:
    """Return (image id, member) for each visible member of `archive_path` that has one of `image_suffixes`.

    The id is the sample's key: the member's name up to the first dot of its last component. In a sample with several
    images, such as `a.jpg` and `a.depth.png`, it extends to the last dot.
    """
    members = [
        (path, member)
        for path, member in _read_members(archive_path)
        if path.suffix.lower() in image_suffixes and not path.name.startswith(".")
    ]
    keys = [str(path.parent / path.name.partition(".")[0]) for path, _ in members]
    image_counts = Counter(keys)
    return [
        (key if image_counts[key] == 1 else str(path.parent / path.stem), member)
        for key, (path, member) in zip(keys, members, strict=True)
    ]


def _read_members(archive_path: Path) -> list[tuple[PurePosixPath, TarMember]]:
    """Return the files in `archive_path`. A symlink or a special file has no content, so it is an unreadable image."""
    members = []
    extent_by_name: dict[str, tuple[int, int]] = {}
    try:
        with archive_path.open("rb") as file, tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            for header in archive:
                if header.isreg() and not header.issparse():
                    extent_by_name[header.name] = (header.offset_data, header.size)
                if not header.isdir():
                    path = PurePosixPath(header.name)
                    extent = extent_by_name.get(header.linkname if header.islnk() else header.name, (0, 0))
                    members.append((path, TarMember(archive_path, str(path), *extent)))
            # tarfile takes a missing or corrupt header for the end of the archive, which is really a block of zeros.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no valid header at byte {archive.offset}")
    except tarfile.TarError as error:
        raise ComproError(
            f"{archive_path} is truncated, corrupt or compressed ({error}); expected a complete, uncompressed tar file"
        ) from error
    return members
