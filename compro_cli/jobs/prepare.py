"""The `prepare` job: converts a dataset's captions to one control table per split."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from compro_cli.datasets.common import GroundedCaption
from compro_cli.errors import ComproError
from compro_cli.formats.manifests import LengthLevels
from compro_cli.storage.files import validate_output_file
from compro_cli.storage.staging import open_staging_directory
from compro_cli.training.split_tables import TABLE_FILE_NAMES, write_split_tables


def run_prepare_job(
    captions: Iterator[GroundedCaption], output_directory: Path, length_levels: LengthLevels, overwrite: bool
) -> dict[str, int]:
    """Write `captions` to one table per split in `output_directory`, and return {split: row count}."""
    for file_name in TABLE_FILE_NAMES.values():
        validate_output_file(output_directory / file_name, overwrite=overwrite)
    with open_staging_directory(output_directory, overwrite=overwrite) as staging:
        first_caption = next(captions, None)  # The columns depend on the dataset.
        if first_caption is None:
            raise ComproError("the annotations contain no caption with a region")
        staging.output_path.mkdir()
        paths = {split: staging.output_path / file_name for split, file_name in TABLE_FILE_NAMES.items()}
        return write_split_tables(chain([first_caption], captions), first_caption.cells, paths, length_levels)
