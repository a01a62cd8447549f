import json

import numpy as np
import pytest

from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.signals.registry import SIGNALS
from compro_cli.signals.sampler import ControlSampler, RegionSampler


@pytest.mark.parametrize("length_levels", LENGTH_LEVELS.values(), ids=LENGTH_LEVELS.keys())
def test_sampled_controls_are_distinct_and_feasible(length_levels):
    # Region 0 is the whole image. Regions 2N - 1 and 2N are overlapping boxes of object N.
    object_boxes = [[left, 0, left + 9, bottom] for left in range(0, 100, 10) for bottom in (50, 51)]
    boxes = np.float32([[0, 0, 100, 100], *object_boxes])
    image = ImageFeatures("a", np.zeros((len(boxes), 2), np.float32), boxes, np.array([100, 100]))

    sampler = ControlSampler(length_levels.ranges, SIGNALS, RegionSampler.schema)
    rows = sampler.sample_rows(RegionSampler(image), 300, np.random.default_rng(0))
    assert len(set(map(json.dumps, rows))) == 300
    for row in rows:
        object_ids = [(region_index + 1) // 2 for (region_index,) in row["regions"]]
        _, max_words = length_levels.ranges[row["length_level"] - 1]
        assert 0 not in object_ids
        assert len(set(object_ids)) == len(object_ids)
        assert len(object_ids) <= max_words / 3
