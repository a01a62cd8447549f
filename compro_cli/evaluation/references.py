"""Reference captions from a file of their own, for tables that have no `reference` column."""

from collections import defaultdict
from pathlib import Path

from compro_cli.datasets.captions import parse_image_name, read_captions
from compro_cli.datasets.image_names import ImageNameResolver
from compro_cli.errors import RowError
from compro_cli.progress import JobStats
from compro_cli.tables.cells import Row, is_blank
from compro_cli.tables.messages import format_value
from compro_cli.tables.readers import Table


class ReferenceIndex:
    def __init__(self, source: Path | Table, stats: JobStats) -> None:
        """Read `source` as `read_captions` does."""
        self._images_by_id = {}
        self._captions_by_name: dict[str, list[str]] = defaultdict(list)
        for image in read_captions(source, stats):
            self._images_by_id[image.dataset_id] = image
            self._captions_by_name[image.name] += image.captions
        self._name_resolver = ImageNameResolver(self._captions_by_name, "the references")

    def find_references(self, row: Row) -> list[str]:
        """Return the references of the image of `row`, whose `image_id` may be a dataset id or a file name."""
        name = parse_image_name(row)
        image = self._images_by_id.get(name) if is_blank(row, "file_name") else None
        if image is None:
            return self._captions_by_name[self._name_resolver.resolve_name(name)]
        # In COCO's results format an integer is a dataset id. Text may also be the stem of another image's file.
        if isinstance(row["image_id"], str) and name != image.name and name in self._captions_by_name:
            raise RowError(
                f"image_id {format_value(name)} is the id of {format_value(image.name)} in the references, and also "
                "the name of another image; add a file_name column, or store ids as integers"
            )
        return image.captions
