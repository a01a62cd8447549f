from dataclasses import replace

import numpy as np
import pytest

from compro_cli.errors import RowError
from compro_cli.features.image_features import ImageFeatures, RegionOrigin
from compro_cli.signals.base import SignalContext
from compro_cli.signals.region_options import MissingMention, RegionOptions
from compro_cli.signals.regions import RegionSignal

REGIONS = [
    ([0, 0, 200, 100], "image", RegionOrigin.DETECTED),
    ([0, 0, 50, 50], "dog", RegionOrigin.DETECTED),
    ([100, 0, 150, 50], "dog", RegionOrigin.DETECTED),
    ([60, 60, 80, 80], "sports ball", RegionOrigin.DETECTED),
    ([0, 0, 50, 40], "ocelot", RegionOrigin.BOX),
    ([160, 60, 200, 100], "", RegionOrigin.BOX),
    ([100, 60, 140, 100], "oak tree", RegionOrigin.LOCATED),
]
BOXES, LABELS, ORIGINS = map(list, zip(*REGIONS, strict=True))
IMAGE = ImageFeatures("park", np.zeros((7, 8), np.float32), np.float32(BOXES), np.float32([200, 100]), LABELS, ORIGINS)
SIGNAL = RegionSignal(SignalContext())


def parse_control(row, image=IMAGE, **options):
    return RegionSignal(SignalContext(region_options=RegionOptions(**options))).parse_control(row, image)


@pytest.mark.parametrize(
    ("row", "options", "expected_sets", "expected_names"),
    [
        ({"mention": ["Puppies", "ball"]}, {}, [[1, 2], [3]], ["Puppies", "ball"]),
        ({"mention": ["Oak Tree"]}, {}, [[6]], ["Oak Tree"]),
        ({"mention": ["cat", "ball"]}, {"missing_mention": MissingMention("skip")}, [[3]], ["ball"]),
        ({"mention": ["ball", "ball"]}, {"missing_mention": MissingMention("skip")}, [[3]], ["ball"]),
        ({"mention": ["cat", "ball"]}, {"missing_mention": MissingMention("force")}, [[0], [3]], ["cat", "ball"]),
        ({"regions": [1, 2, 3], "mention": ["R2-D2", None, ""]}, {}, [[1], [2], [3]], ["R2-D2", "", ""]),
        ({"regions": [1], "mention": [None]}, {}, [[1]], None),
        ({"boxes": [60, 60, 80, 80], "mention": "orb"}, {}, [[3]], ["orb"]),
        ({"boxes": [60, 60, 20, 20]}, {"box_format": "xywh"}, [[3]], None),
        ({"boxes": [2, 62, 12, 72]}, {"min_box_iou": 0}, [[0]], None),
        ({"boxes": [60, 60, 66, 80]}, {}, [[3]], None),  # An IoU of exactly 0.3.
        ({"boxes": [0, 0, 50, 40]}, {}, [[4]], None),
        ({"boxes": [160, 60, 205, 105]}, {}, [[5]], None),  # Its own region was clipped to the image.
        ({"boxes": [0, 0, 50, 38]}, {}, [[1]], None),  # Region 4 is closer, but is the box of another row.
    ],
)
def test_parse_control_selects_regions_and_keeps_names(row, options, expected_sets, expected_names):
    control = parse_control(row, **options)
    assert (control.sets, control.names) == (expected_sets, expected_names)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"mention": ["ocelot"]}, "'ocelot', which was not found .* labels are: dog, sports ball. .*--missing-mention"),
        ({"mention": ["tree"]}, "not found"),
        ({"mention": ["dog", None]}, "no name at index 1"),
        ({"mention": [3]}, "expected strings"),
        ({"regions": [1, 2], "mention": ["dog"]}, "1 names for 2 region sets"),
        ({"boxes": [2, 62, 12, 72]}, "highest IoU is 0.005, and --min-box-iou is 0.3"),
        ({"boxes": [160, 60, 400, 200]}, r"extends beyond the image, whose size is \[200, 100\]"),
        ({"boxes": [162, 62, 200, 100]}, "matches no region"),
        ({"boxes": [100, 60, 140, 100]}, "matches no region"),
        ({"boxes": [[[0, 0, 50, 50]] * 1001]}, "1001 boxes in total"),
    ],
)
def test_parse_control_rejects_row(row, message):
    with pytest.raises(RowError, match=message):
        parse_control(row)


def test_parse_control_turns_signal_off_if_every_name_is_skipped():
    assert parse_control({"mention": ["cat", "bird"]}, missing_mention=MissingMention("skip")) is None


def test_parse_control_forces_name_onto_all_detections_without_whole_image():
    image = replace(IMAGE, labels=None)
    assert parse_control({"mention": ["cat"]}, image, missing_mention=MissingMention("force")).sets == [[0, 1, 2, 3]]


def test_parse_control_orders_equal_sets_independently_of_row():
    first, second = (
        parse_control({"regions": [1, 1], "mention": names, "ordered": False}) for names in (["a", "b"], ["b", "a"])
    )
    assert first.names == second.names


def test_score_caption_indexes_input_row_after_skipping_and_sorting():
    control = parse_control(
        {"mention": ["cat", "ball", "dog"], "ordered": False}, missing_mention=MissingMention("skip")
    )
    sorted_control = control.reorder_sets([1, 0])
    scores = SIGNAL.score_caption(sorted_control, "A ball")
    assert (scores["region_order"], scores["regions_named"]) == ([1, 2], [None, True, False])
    assert SIGNAL.score_caption(sorted_control, "A dog with a ball")["regions_ok"] is True


def test_score_caption_ignores_whole_image_and_labels_of_table_boxes():
    scores = SIGNAL.score_caption(parse_control({"regions": [0, 4, 1]}), "An ocelot and a puppy")
    assert (scores["regions_named"], scores["regions_ok"]) == ([None, None, True], True)


def test_score_caption_prefers_mention_in_noun_scores():
    scores = SIGNAL.score_caption(parse_control({"regions": [1, 3], "mention": ["fox", None]}), "A fox with a ball")
    assert (scores["region_nw"], scores["region_iou"]) == (1, 1)
