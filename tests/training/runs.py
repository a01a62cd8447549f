"""Runs `compro train` in this process, on the demo's features and a table of five examples."""

from pathlib import Path

from compro_cli.assets import DEMO
from compro_cli.features.store import FeatureStore
from compro_cli.formats.manifests import CheckpointManifest
from compro_cli.training.dataset import CaptionDataset, Phrase
from compro_cli.training.feature_file import open_feature_file
from tests.cli import run_cli

FEATURES_PATH = DEMO / "feats.h5"
FEATURE_DIM = 768
TABLE_PATH = Path(__file__).with_name("rows.jsonl")
SMALL_MODEL = {"width": 64, "region_width": 64, "layers": 1, "heads": 2, "full_softmax": False}
NO_REGULARIZATION = {
    "dropout": 0,
    "drop_regions": 0,
    "drop_structure": 0,
    "fronted": 0,
    "fragments": 0,
    "past": 0,
    "truncated": 0,
    "subsets": 0,
    "named": 0,
}


def parse_segments(marked_caption):
    """Return the segments of a caption whose phrases are enclosed in "|"."""
    return [Phrase(text, index // 2) if index % 2 else text for index, text in enumerate(marked_caption.split("|"))]


def read_dataset(features_path, table_path, model_config, temporary_directory):
    """Return the CaptionDataset of `table_path`, and the matrix that its features index."""
    with (
        FeatureStore(features_path) as feature_store,
        open_feature_file(feature_store, model_config.feature_dim, temporary_directory) as feature_file,
    ):
        return CaptionDataset.read_table(table_path, feature_file, model_config), feature_file.map_matrix()


def format_settings(**settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def run_train(output_directory, *options, table_path=TABLE_PATH, status=0, **settings):
    """Train and validate on `table_path`, with `settings` as `--set` options, and return the completed process."""
    arguments = ["train", FEATURES_PATH, table_path, "--val", table_path, "-o", output_directory, "--device", "cpu"]
    # Quantizing GPT-2, or a softmax over all of its tokens, would take longer than the rest of these runs.
    return run_cli(
        *arguments, *options, *format_settings(**{"int8": False, "full_softmax": False} | settings), status=status
    )


def train_checkpoint(output_directory, *options, **settings):
    """Like `run_train`, but return the manifest of the checkpoint."""
    run_train(output_directory, *options, **settings)
    return CheckpointManifest.load(output_directory)


def assert_checkpoints_identical(actual_directory, expected_directory):
    for file_name in (CheckpointManifest.FILE, CheckpointManifest.WEIGHTS_FILE):
        assert (actual_directory / file_name).read_bytes() == (expected_directory / file_name).read_bytes(), file_name
