from dataclasses import replace

import numpy as np

from compro_cli.features.adapter import Adapter
from compro_cli.features.adapter_fitting import FeaturePair, fit_adapter
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.statistics import FeatureSignature, FeatureStatistics


def test_fit_adapter_recovers_features_of_held_out_image(tmp_path):
    rng = np.random.default_rng(0)
    projection = rng.standard_normal((16, 40))
    # (image_count, region_count, feature_dim). Image 0 is held out.
    target_features = rng.standard_normal((60, 5, 16)).astype(np.float32)
    source_features = (target_features @ projection).astype(np.float32)
    pairs = [
        FeaturePair(source, np.vstack([target, target.mean(axis=0)]))
        for source, target in zip(source_features[1:], target_features[1:], strict=True)
    ]
    source_signature = FeatureSignature(None, FeatureStatistics.from_images([ImageFeatures("a", source_features[1])]))

    adapter, cosine_similarity = fit_adapter(pairs, source_signature, "target")
    adapter.save(tmp_path / "adapter")
    held_out_image = ImageFeatures("held-out", source_features[0], np.ones((5, 4), np.float32))
    adapted_image = Adapter.load(tmp_path / "adapter").adapt_features(held_out_image)
    assert cosine_similarity > 0.9
    assert np.corrcoef(adapted_image.features[:5].ravel(), target_features[0].ravel())[0, 1] > 0.9
    assert adapted_image.get_normalized_boxes()[5].tolist() == [0, 0, 1, 1]

    labelled_image = replace(held_out_image, labels=["image", "dog", "dog", "", ""])
    assert adapter.adapt_features(labelled_image).get_requested_indices() == {3, 4}
