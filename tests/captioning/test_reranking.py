import pytest

from compro_cli.api import Model, Search
from compro_cli.extraction.similarity import SimilarityScorer
from compro_cli.jobs.demo import DEMO_FEATURES_PATH


@pytest.mark.slow
def test_reranked_captions_have_the_similarity_to_their_own_image(one_layer_bundle, demo_images):
    controls = [{"image_id": image_id} for image_id in ("cat", "missing", "coffee")]
    options = {"search": Search(beams=2, num_captions=2), "max_words": 3, "image_similarity": True, "rerank": True}
    table = Model(one_layer_bundle, device="cpu").caption(DEMO_FEATURES_PATH, controls, workers=1, **options)
    rows = table.to_pylist()
    assert [row["image_id"] for row in rows] == ["cat", "cat", "missing", "coffee", "coffee"]
    assert rows.pop(2)["image_similarity"] is None
    images = [demo_images[row["image_id"]] for row in rows]
    expected = SimilarityScorer("cpu").score_captions(images, [row["caption"] for row in rows])
    assert [row["image_similarity"] for row in rows] == pytest.approx(expected, abs=1e-4)
