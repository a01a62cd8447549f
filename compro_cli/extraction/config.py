"""The constants that define the extracted features, and the names of the exported graphs' files and tensors."""

from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import version

WHOLE_IMAGE_BOX = (0, 0, 1, 1)  # Normalized xyxy.


@dataclass(frozen=True, slots=True)
class DetectorConfig:
    model_id: str = "facebook/detr-resnet-50"
    revision: str = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
    input_side: int = 384  # In pixels.
    grid_size: int = 12  # The side of the backbone's feature map.
    min_confidence: float = 0.7
    nms_iou_threshold: float = 0.7
    max_detections: int = 36


@dataclass(frozen=True, slots=True)
class EncoderConfig:
    model_id: str = "google/siglip-base-patch16-224"
    revision: str = "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
    input_side: int = 224
    grid_size: int = 14  # The patches along each side.
    feature_dim: int = 768
    token_count: int = 64  # The text encoder was trained on texts that are padded to this length.


@dataclass(frozen=True, slots=True)
class LocatorConfig:
    model_id: str = "google/owlvit-base-patch32"
    revision: str = "cbc355fb364588351c5d51c7f74465e8e7ec6f72"
    input_side: int = 768
    token_count: int = 16
    query_template: str = "a photo of a {}"
    min_score: float = 0.065  # Chosen on COCO's validation table with tests/benchmarks/locating.py.
    # A plural name also gets the boxes that score at least this fraction of its best box's score.
    min_relative_score: float = 0.6
    nms_iou_threshold: float = 0.3
    max_plural_boxes: int = 4


class GraphFile(StrEnum):
    """The files in the directory of an exported model. No model has all of them."""

    IMAGE = "image.onnx"
    POOLING = "pooling.onnx"
    TEXT = "text.onnx"
    TOKENIZER = "tokenizer.json"
    LABELS = "labels.json"  # {class id: label}


class GraphTensor(StrEnum):
    """The inputs and outputs of the graphs. They are float32 unless noted."""

    PIXELS = "pixels"  # uint8 (image_count, side, side, 3)
    TOKEN_IDS = "token_ids"  # int64 (text_count, token_count)
    TEXT_EMBEDS = "text_embeds"  # SigLIP: (text_count, feature_dim). OWL-ViT: (text_count, token_count, embed_dim).
    BOXES = "boxes"  # (image_count, box_count, 4), normalized cxcywh
    CLASS_PROBABILITIES = "class_probabilities"  # (image_count, box_count, class_count); the last class is "no object"
    CLASS_EMBEDS = "class_embeds"  # (image_count, box_count, embed_dim)
    LOGIT_SHIFTS = "logit_shifts"  # (image_count, box_count, 1)
    LOGIT_SCALES = "logit_scales"  # (image_count, box_count, 1)
    PATCH_LOGITS = "patch_logits"  # (image_count, head_count, 1, patch_count)
    PATCH_VALUES = "patch_values"  # (image_count, head_count, patch_count, head_size)
    PATCH_COVERAGE = "patch_coverage"  # (image_count, box_count, patch_count)
    FEATURES = "features"  # (image_count, box_count, feature_dim)


DETECTOR = DetectorConfig()
ENCODER = EncoderConfig()
LOCATOR = LocatorConfig()
EXTRACTOR = f"{ENCODER.model_id}:box-pooled"  # Stored in feature files and checkpoints.


def describe_extraction() -> str:
    """Return everything but the inputs that extracted regions depend on, for cache keys and fingerprints."""
    return repr((version("compro"), DETECTOR, ENCODER, LOCATOR))
