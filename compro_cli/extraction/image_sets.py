"""Finds the images that a command's paths name, and gives each an id. This module imports no image library."""

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from compro_cli.errors import ComproError
from compro_cli.extraction.tar_shards import TAR_SUFFIX, TarMember, list_tar_images
from compro_cli.features.store import HDF5_SUFFIXES, FeatureSource
from compro_cli.progress import log
from compro_cli.storage.files import STDIO, escape_undecodable_bytes, list_visible_files, read_lines

IMAGE_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".heif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
}
IMAGE_OR_TAR_SUFFIXES = {*IMAGE_SUFFIXES, TAR_SUFFIX}
_PATH_LIST_SUFFIXES = {".txt", ".lst", ".list"}
_COMPRESSED_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


class ImageFile(Protocol):
    """An encoded image: a Path, a TarMember or a MemoryImage. `str` names it in messages."""

    def open(self, mode: Literal["rb"], /) -> io.BufferedReader | io.BytesIO: ...


@dataclass(frozen=True, slots=True, eq=False)
class ImageSet(Mapping[str, ImageFile]):
    """{image id: file} for the images of one job."""

    files: dict[str, ImageFile]
    source: Path  # The job's one path, or the common directory of several. It names the set in messages and the cache.

    def __getitem__(self, image_id: str) -> ImageFile:
        return self.files[image_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def derive_file_names(self) -> dict[str, str]:
        """Return {image id: path relative to the set's directory or to its tar file}, without images in memory."""
        root = _get_root_directory(self.source)
        file_names = {}
        for image_id, file in self.files.items():
            if isinstance(file, Path):
                file_names[image_id] = escape_undecodable_bytes(Path(os.path.relpath(file, root)).as_posix())
            elif isinstance(file, TarMember):
                file_names[image_id] = escape_undecodable_bytes(file.name)
        return file_names

    def list_input_paths(self) -> list[Path]:
        """Return the source, and each file on disk that holds an image."""
        files = (file.archive_path if isinstance(file, TarMember) else file for file in self.files.values())
        return [self.source, *dict.fromkeys(file for file in files if isinstance(file, Path))]


def resolve_input(source: FeatureSource) -> FeatureSource | ImageSet:
    """Return the images at the path of `source`, or `source` itself if that path holds features."""
    return find_images(source.path) if contains_images(source.path) else source


def contains_images(path: Path) -> bool:
    """Return whether `path` is an input of `find_images`, rather than features.

    Raise ComproError if it is a directory with both images and HDF5 files.
    """
    if not path.is_dir():
        return _is_path_list(path) or _is_compressed_tar(path) or path.suffix.lower() in IMAGE_OR_TAR_SUFFIXES
    file_paths = list_visible_files(path, {*IMAGE_OR_TAR_SUFFIXES, *HDF5_SUFFIXES})
    feature_paths = [file_path for file_path in file_paths if file_path.suffix.lower() in HDF5_SUFFIXES]
    if feature_paths and any(file_path.suffix.lower() in IMAGE_SUFFIXES for file_path in file_paths):
        raise ComproError(
            f"{path} is ambiguous: it contains both images and HDF5 files. Pass the features, such as "
            f"{feature_paths[0]}, or move them out of the directory to use the images"
        )
    return bool(file_paths) and not feature_paths


def find_images(*paths: Path) -> ImageSet:
    """Return the images in `paths`: images, tar files and directories of either, or one list of those.

    A list is a text file, or STDIO. The id of an image file is its path without the extension, relative to the
    directory of the list, or to the deepest directory that contains all of `paths`.
    """
    for path in paths:
        _validate_path(path, is_only_path=len(paths) == 1)
    source = paths[0] if len(paths) == 1 else _find_common_directory(paths)
    root = _get_root_directory(source)
    if _is_path_list(source):
        file_paths = [root / line.strip('"') for line in read_lines(source)]
    else:
        file_paths = [file_path for path in paths for file_path in _list_image_files(path)]

    files: dict[str, ImageFile] = {}
    for file_path in dict.fromkeys(file_paths):
        for name, file in _name_images(file_path, root):
            image_id = escape_undecodable_bytes(name)
            if files.setdefault(image_id, file) != file:
                raise ComproError(
                    f"{files[image_id]} and {file} have the same image_id {image_id!r}; "
                    "rename one, or give them to separate runs"
                )
    if not files:
        source_name = "standard input" if source == STDIO else source
        raise ComproError(
            f"found no images in {source_name}; expected files ending in {', '.join(sorted(IMAGE_SUFFIXES))}, "
            "or uncompressed .tar files of them"
        )
    return ImageSet(files, source)


def _validate_path(path: Path, is_only_path: bool) -> None:
    expected = "expected an image, a tar file or a directory of either"
    if path != STDIO and not path.exists():
        raise ComproError(f"{path} does not exist; {expected}, or a list of paths")
    if _is_compressed_tar(path):
        raise ComproError(f"{path} is compressed, so its images cannot be read in place; decompress it to a .tar file")
    if not (is_only_path or path.is_dir() or path.suffix.lower() in IMAGE_OR_TAR_SUFFIXES):
        raise ComproError(f"{path} is one of several input paths; {expected}")


def _is_path_list(path: Path) -> bool:
    return path == STDIO or (path.suffix.lower() in _PATH_LIST_SUFFIXES and not path.is_dir())


def _is_compressed_tar(path: Path) -> bool:
    return path.name.lower().endswith(_COMPRESSED_TAR_SUFFIXES) and not path.is_dir()


def _get_root_directory(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _find_common_directory(paths: tuple[Path, ...]) -> Path:
    # Unlike `Path.resolve`, `abspath` keeps symlinks, whose names are part of the ids.
    return Path(os.path.commonpath([os.path.abspath(_get_root_directory(path)) for path in paths]))  # noqa: PTH100


def _list_image_files(path: Path) -> list[Path]:
    """Return `[path]` for a file. For a directory, return its images, or its tar files if it has no images."""
    file_paths = list_visible_files(path, IMAGE_OR_TAR_SUFFIXES)
    image_paths = [file_path for file_path in file_paths if file_path.suffix.lower() != TAR_SUFFIX]
    if 0 < len(image_paths) < len(file_paths):
        log.warning("%s has images, so its tar files are not read; to read those instead, pass them by name", path)
    return image_paths or file_paths


def _name_images(path: Path, root: Path) -> Iterator[tuple[str, ImageFile]]:
    """Yield (image id, file) for the image `path`, or for each image in the tar file `path`."""
    if path.suffix.lower() == TAR_SUFFIX:
        yield from list_tar_images(path, IMAGE_SUFFIXES)
        return
    components = [component for component in Path(os.path.relpath(path, root)).parts if component != ".."]
    stem, _ = os.path.splitext("/".join(components))  # noqa: PTH122 (Path.with_suffix rejects an empty name.)
    yield stem, path
