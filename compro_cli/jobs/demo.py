"""The `demo` job: copy the packaged example to files that the user can edit."""

import io
from pathlib import Path

import pyarrow.json
import pyarrow.parquet as pq

from compro_cli.assets import DEMO
from compro_cli.storage.files import validate_output_file
from compro_cli.storage.staging import open_staging_directory

DEMO_FEATURES_PATH = DEMO / "feats.h5"
DEMO_CONTROLS_PATH = DEMO / "controls.jsonl"


def write_demo_files(output_directory: Path, overwrite: bool) -> None:
    """Write the example to `output_directory`. A file with different content is replaced only if `overwrite`."""
    parquet_buffer = io.BytesIO()
    pq.write_table(pyarrow.json.read_json(DEMO_CONTROLS_PATH), parquet_buffer)
    content_by_path = {
        output_directory / "feats.h5": DEMO_FEATURES_PATH.read_bytes(),
        output_directory / "controls.parquet": parquet_buffer.getvalue(),
        output_directory / "CREDITS.md": (DEMO / "CREDITS.md").read_bytes(),
    }
    # Validate every path first, so that a refusal writes nothing.
    for path, content in content_by_path.items():
        is_unchanged = path.is_file() and path.read_bytes() == content
        validate_output_file(path, overwrite=overwrite or is_unchanged)
    for path, content in content_by_path.items():
        with open_staging_directory(path, overwrite=True) as staging:
            staging.output_path.write_bytes(content)
