"""Stubs of the detectors and the encoder, for tests of the code that schedules and caches their work."""

from types import SimpleNamespace

import numpy as np
import pytest

from compro_cli.devices import Device
from compro_cli.extraction import extractor


class StubModels:
    """Acts as all three models, on a device of `device_type`. It records images by their red value."""

    def __init__(self):
        self.device_type = "cpu"
        self.device_names = []  # The argument of each model load.
        self.batches = []
        self.detected_labels = []
        self.queried_names = []
        self.locator_load_count = 0

    def load_model(self, device_name, thread_count):
        self.device_names.append(device_name)
        return self

    def load_locator(self, device_name, thread_count):
        self.locator_load_count += 1
        return self.load_model(device_name, thread_count)

    @property
    def device(self):
        return Device(self.device_type)

    def detect_objects(self, images):
        self.batches.append([image.getpixel((0, 0))[0] for image in images])
        boxes = np.tile(np.float32([0.5, 0.5, 1, 1]), (len(self.detected_labels), 1))
        return [SimpleNamespace(boxes=boxes, labels=self.detected_labels) for _ in images]

    def locate_names(self, image, names):
        """Find one box for every name but "unicorn"."""
        self.queried_names += names
        return [np.tile(np.float32([0, 0, 1, 0.5]), (int(name != "unicorn"), 1)) for name in names]

    def encode_regions(self, images, boxes_per_image):
        return [
            np.tile(np.float32(image.getpixel((0, 0))), (len(boxes), 1))
            for image, boxes in zip(images, boxes_per_image, strict=True)
        ]


@pytest.fixture
def stub_models(monkeypatch):
    models = StubModels()
    monkeypatch.setattr(extractor, "Detector", models.load_model)
    monkeypatch.setattr(extractor, "RegionEncoder", models.load_model)
    monkeypatch.setattr(extractor, "NameLocator", models.load_locator)
    monkeypatch.setattr(extractor, "count_usable_cores", lambda: 1)  # One thread records the batches in order.
    return models
