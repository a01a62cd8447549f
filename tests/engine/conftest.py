import pytest

from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig
from compro_cli.formats.bundle import Bundle
from compro_cli.signals.base import SignalContext
from compro_cli.signals.registry import SIGNALS, create_signals, parse_controls
from compro_cli.signals.request import CaptionRequest

ROWS = [
    {"image_id": "cat"},
    {"image_id": "photographer", "regions": [[1], [3, 4], [0], [2]], "length_level": 4, "tense": "be + v"},
    {"image_id": "astronaut", "regions": [1], "length_level": 1},
    {"image_id": "coffee", "regions": [3, 2], "length_level": 3, "tense": "v-ing"},
    {"image_id": "astronaut", "max_words": 3},
    {"image_id": "photographer", "regions": [1, 0, 2], "min_words": 9, "max_words": 10, "tense": "v"},
]


@pytest.fixture(scope="session")
def requests(demo_images):
    signals = create_signals(SIGNALS, SignalContext())
    images = [demo_images[row["image_id"]] for row in ROWS]
    return [CaptionRequest(image, parse_controls(row, image, signals)) for row, image in zip(ROWS, images, strict=True)]


@pytest.fixture(scope="session")
def starter_engine(starter_bundle):
    return load_engine(Bundle.load(starter_bundle), EngineConfig.from_options("cpu"))


@pytest.fixture(scope="session")
def one_layer_engine(one_layer_bundle):
    return load_engine(Bundle.load(one_layer_bundle), EngineConfig.from_options("cpu"))
