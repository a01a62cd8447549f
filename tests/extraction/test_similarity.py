from dataclasses import replace

import numpy as np
import pytest

from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.config import EXTRACTOR
from compro_cli.extraction.similarity import SimilarityScorer, get_whole_image_feature, validate_similarity_extractor
from compro_cli.features.image_features import ImageFeatures, RegionOrigin

CAPTION_BY_IMAGE_ID = {
    "astronaut": "A smiling astronaut in an orange suit.",
    "cat": "a close-up of a tabby cat",
    "coffee": "a cup of espresso on a saucer",
}


@pytest.fixture(scope="module")
def scorer():
    return SimilarityScorer("cpu")


@pytest.mark.slow
def test_score_captions_ranks_own_caption_first(scorer, demo_images):
    captions = list(CAPTION_BY_IMAGE_ID.values())
    images = [demo_images[image_id] for image_id in CAPTION_BY_IMAGE_ID for _ in captions]
    scores = scorer.score_captions(images, captions * 3).reshape(3, 3)
    assert scores.diagonal().min() > 0.08
    assert scores[~np.eye(3, dtype=bool)].max() < 0.03


@pytest.mark.slow
def test_score_captions_is_independent_of_other_captions(scorer, demo_images):
    image = demo_images["cat"]
    captions = ["", "very " * 100, "\u732b \ud800", "a cat"]
    scores = scorer.score_captions([image] * len(captions), captions)
    assert np.isfinite(scores).all()
    np.testing.assert_array_equal(scores[-1:], scorer.score_captions([image], ["A cat."]), strict=True)
    assert scorer.score_captions([], []).shape == (0,)


@pytest.mark.parametrize(("extractor", "expected_name"), [("faster-rcnn", "faster-rcnn"), (None, "an unnamed")])
def test_validate_similarity_extractor_rejects_other_extractors(extractor, expected_name):
    validate_similarity_extractor(EXTRACTOR)
    with pytest.raises(ComproError, match=f"these are from {expected_name}"):
        validate_similarity_extractor(extractor)


def test_get_whole_image_feature_ignores_requested_box_of_same_name():
    features = np.arange(2 * 768, dtype=np.float32).reshape(2, 768)
    image = ImageFeatures("a", features, labels=["image", "image"], origins=[RegionOrigin.BOX, RegionOrigin.DETECTED])
    np.testing.assert_array_equal(get_whole_image_feature(image), features[1])
    with pytest.raises(RowError, match="'a' has no whole-image region"):
        get_whole_image_feature(replace(image, labels=["image", "cat"]))
