"""Resolution of a control table's image ids to stored ids, and sharding by image id."""

import re
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from compro_cli.errors import RowError
from compro_cli.tables.messages import format_value
from compro_cli.text.words import normalize_unicode

_IMAGE_SUFFIX_PATTERN = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|hei[cf])$", re.IGNORECASE)
# Other numbered files, such as video frames, need their directories to be distinct.
_COCO_DIRECTORY_PATTERN = re.compile(r"^.*/(?=(COCO_[a-z]+\d{4}_)?\d{12}$)")
_MAX_ID_DIGITS = 20  # As in a 64-bit hash.
_NUMERIC_ID_PATTERN = re.compile(r"^(?:COCO_[a-z]+\d{4}_)?0*(\d+)(?:\.0)?$")
# img2dataset stores the sample 000120007 as 00012/000120007.jpg, in a directory named by its key's first digits.
_KEY_DIRECTORY_PATTERN = re.compile(r"^(\d{5,})/(?=\1\d+$)")


class ImageIdResolver:
    """Resolves ids to `stored_ids`, which should be a set or a dict. Errors refer to them as `source_name`."""

    def __init__(self, stored_ids: Collection[str], source_name: str) -> None:
        self._stored_ids = stored_ids
        self._source_name = source_name

    def resolve_id(self, image_id: str) -> str:
        """Return `image_id` if it is stored, and otherwise the only stored id with the same normalized form."""
        if image_id in self._stored_ids:
            return image_id
        candidates = self._stored_ids_by_normalized_id.get(_normalize_image_id(image_id), [])
        if not candidates:
            example_id = next(iter(self._stored_ids))
            raise RowError(
                f"image {format_value(image_id)} is not in {self._source_name}; "
                f"expected an id such as {format_value(example_id)}"
            )
        if len(candidates) > 1:
            raise RowError(f"image {format_value(image_id)} is ambiguous; expected one of {format_value(candidates)}")
        return candidates[0]

    @cached_property
    def _stored_ids_by_normalized_id(self) -> dict[str, list[str]]:
        ids_by_normalized_id = defaultdict(list)
        for image_id in self._stored_ids:
            ids_by_normalized_id[_normalize_image_id(image_id)].append(image_id)
        return ids_by_normalized_id


@dataclass(frozen=True, slots=True)
class Shard:
    """The partition `index` of `count` disjoint partitions of the image ids."""

    index: int = 0
    count: int = 1

    def __contains__(self, image_id: str) -> bool:
        # Hashing the normalized id assigns an image to the same shard in `extract` and in `caption`.
        return zlib.crc32(_normalize_image_id(image_id).encode(errors="replace")) % self.count == self.index

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def remove_image_suffix(image_id: str) -> str:
    return _IMAGE_SUFFIX_PATTERN.sub("", image_id)


def parse_numeric_id(image_id: str) -> int | None:
    """Return the number in an id such as "val2014/COCO_val2014_000000037209" or "037209.jpg", or else None."""
    digits = _normalize_image_id(_COCO_DIRECTORY_PATTERN.sub("", remove_image_suffix(image_id)))
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) <= _MAX_ID_DIGITS else None


def _normalize_image_id(image_id: str) -> str:
    """Remove the file suffix from `image_id` and, if it is numeric, any known prefix, leading zeros and ".0"."""
    stem = remove_image_suffix(normalize_unicode(image_id.strip()))
    return _NUMERIC_ID_PATTERN.sub(r"\1", _KEY_DIRECTORY_PATTERN.sub("", stem))
