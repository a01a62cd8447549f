"""The similarity of a caption to its image: SigLIP's cosine between the text and the stored whole-image feature."""

from collections.abc import Sequence

import numpy as np

from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.config import ENCODER, EXTRACTOR, GraphFile, GraphTensor
from compro_cli.extraction.graph_cache import ExportedModel, VisionModel, compute_outputs
from compro_cli.features.image_features import ImageFeatures, RegionOrigin
from compro_cli.features.statistics import normalize_vectors
from compro_cli.formats.manifests import Precision
from compro_cli.signals.region_names import WHOLE_IMAGE_LABEL

_BATCH_SIZES = {"cpu": 4, "cuda": 256}
_PAD_TOKEN_ID = 1  # SigLIP pads with its end token.


class SimilarityScorer:
    """Several threads may use it concurrently."""

    def __init__(self, device_name: str, thread_count: int | None = None, precision: Precision | None = None) -> None:
        model = ExportedModel.load(VisionModel.SIGLIP_TEXT, device_name, precision)
        self._session = model.create_session(GraphFile.TEXT, thread_count)
        self._tokenizer = model.load_tokenizer(ENCODER.token_count, _PAD_TOKEN_ID)
        self._batch_size = _BATCH_SIZES[model.device.type]

    def score_captions(self, images: Sequence[ImageFeatures], captions: Sequence[str]) -> np.ndarray:
        """Return the cosine between each of `captions` and the image at the same index, with shape (caption_count,).

        Raise RowError if one of `images` has no whole-image region.
        """
        features = np.array([get_whole_image_feature(image) for image in images], np.float32)
        return np.vecdot(normalize_vectors(features.reshape(-1, ENCODER.feature_dim)), self.embed_captions(captions))

    def embed_captions(self, captions: Sequence[str]) -> np.ndarray:
        """Return unit vectors with shape (caption_count, feature_dim). Equal captions are encoded once."""
        unique_captions = list(dict.fromkeys(captions))
        embeds: dict[str, np.ndarray] = {}
        for start in range(0, len(unique_captions), self._batch_size):
            batch = unique_captions[start : start + self._batch_size]
            # The tokenizer rejects surrogates, which represent the bytes of a partial character.
            texts = [caption.encode(errors="ignore").decode() for caption in batch]
            token_ids = np.array([self._tokenizer.encode(text).ids for text in texts], np.int64)
            outputs = compute_outputs(self._session, {GraphTensor.TOKEN_IDS: token_ids})
            embeds.update(zip(batch, normalize_vectors(outputs[GraphTensor.TEXT_EMBEDS]), strict=True))
        return np.array([embeds[caption] for caption in captions], np.float32).reshape(-1, ENCODER.feature_dim)


def validate_similarity_extractor(extractor: str | None) -> None:
    """Raise ComproError unless the features of `extractor`, which a feature file names, can be compared with text."""
    if extractor != EXTRACTOR:
        raise ComproError(
            f"--image-similarity and --rerank need features from `compro extract`, {EXTRACTOR}; these are from "
            f"{extractor or 'an unnamed extractor'}. Pass the images in place of the features"
        )


def get_whole_image_feature(image: ImageFeatures) -> np.ndarray:
    """Return the feature of the whole-image region of `image`. Raise RowError if it has none."""
    image.validate_feature_dim(ENCODER.feature_dim)
    for index, label in enumerate(image.labels or ()):
        if label == WHOLE_IMAGE_LABEL and image.get_origin(index) is RegionOrigin.DETECTED:
            return image.features[index]
    raise RowError(
        f"image_id {image.image_id!r} has no whole-image region, labelled {WHOLE_IMAGE_LABEL!r}, for "
        "image_similarity; extract it again with `compro extract`"
    )
