"""The stored names of compro's HDF5 format, and the functions that open files with a bounded metadata cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from compro_cli.errors import ComproError
from compro_cli.features.image_features import ArrayName, decode_text

# Released files depend on these values.
FORMAT_VERSION = 1
FORMAT_VERSION_ATTRIBUTE = "compro_format"
EXTRACTOR_ATTRIBUTE = "extractor"
# The name of a dataset is the image id followed by its suffix, as in Show, Control and Tell.
DATASET_SUFFIXES = {
    ArrayName.FEATURES: "_features",
    ArrayName.BOXES: "_boxes",
    ArrayName.SIZE: "_size",
    ArrayName.LABELS: "_labels",
    ArrayName.ORIGINS: "_origins",
}
# A slash in an image id creates a group, whose name may be that of another image's dataset, as for the ids "a" and
# "a_labels/b". The later of two such images is stored in this group, under its percent-encoded id.
ENCODED_ID_PREFIX = ".encoded_ids/"

_SYMBOL_TABLE_MESSAGE_FLAG = 1 << 0x11  # The object header message that identifies a group in the pre-1.8 format.
_METADATA_CACHE_BYTES = 2 << 20  # The cache uses about ten times its nominal size in memory.
_MAX_METADATA_CACHE_BYTES = 128 << 20  # The limit of the HDF5 library.


def open_hdf5_file(path: Path) -> h5py.File:
    """Open `path` for reading. Raise ComproError if it is not HDF5, or if its format version is too new."""
    try:
        # Many network file systems have no locks. With the default driver, HDF5 would refuse `locking=False` for a
        # file that this process has open elsewhere with locking.
        file = h5py.File(path, "r", driver="stdio", locking=False)
    except OSError as error:
        raise ComproError(f"{path} cannot be read as HDF5 (`compro convert` reads TSV and npz): {error}") from error
    format_version = file.attrs.get(FORMAT_VERSION_ATTRIBUTE, FORMAT_VERSION)
    if format_version > FORMAT_VERSION:
        raise ComproError(
            f"{path} has format version {format_version}, from a newer compro; "
            f"expected at most {FORMAT_VERSION}. Upgrade to read it"
        )
    _limit_metadata_cache(file)
    return file


@contextmanager
def create_hdf5_file(path: Path, extractor: str | None) -> Iterator[h5py.File]:
    """Create `path` with the current format version and the name of the features' `extractor`."""
    # With a Python file object, a full disk raises a plain OSError. The 1.8 format scales to millions of datasets.
    with path.open("w+b") as binary_file, h5py.File(binary_file, "w", libver=("v108", "v108")) as file:
        _limit_metadata_cache(file)
        file.attrs[EXTRACTOR_ATTRIBUTE] = extractor or ""
        file.attrs[FORMAT_VERSION_ATTRIBUTE] = FORMAT_VERSION
        yield file


def read_extractor(file: h5py.File) -> str | None:
    return decode_text(file.attrs.get(EXTRACTOR_ATTRIBUTE, "")) or None


def _limit_metadata_cache(file: h5py.File) -> None:
    # A pre-1.8 group stores all its names in one heap. If the heap does not fit in the cache, every lookup rereads it.
    root_info = h5py.h5o.get_info(file.id)
    has_symbol_table = root_info.hdr.mesg.present & _SYMBOL_TABLE_MESSAGE_FLAG
    heap_bytes = root_info.meta_size.obj.heap_size if has_symbol_table else 0
    cache_bytes = min(_METADATA_CACHE_BYTES + heap_bytes, _MAX_METADATA_CACHE_BYTES)
    cache_config = file.id.get_mdc_config()
    cache_config.set_initial_size = True
    cache_config.initial_size = cache_bytes
    cache_config.min_size = cache_bytes
    cache_config.max_size = cache_bytes
    file.id.set_mdc_config(cache_config)
