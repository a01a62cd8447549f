"""The paths of the data files that are installed with the package."""

from pathlib import Path

_ASSET_DIRECTORY = Path(__file__).parent

STARTERS = _ASSET_DIRECTORY / "starters"
BOTTOM_UP_ADAPTER = _ASSET_DIRECTORY / "bottom-up.safetensors"
DEMO = _ASSET_DIRECTORY / "demo"
DETECTOR_RANGES = _ASSET_DIRECTORY / "detector-ranges.safetensors"
REPORT = _ASSET_DIRECTORY / "report"
WORD_VECTORS = _ASSET_DIRECTORY / "word-vectors.npz"
