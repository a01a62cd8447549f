"""Images per second of `compro extract`, and the agreement of its regions with those of fp32 on the CPU.

    python tests/benchmarks/extraction.py --images images
    python tests/benchmarks/extraction.py --device cuda --random-weights

Without `--images`, it generates JPEGs of 640 x 480 pixels. With `--random-weights`, it downloads nothing. The exit
status is 1 if the mean cosine is below MIN_COSINE, or too few detections agree.
"""

import json
import os
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.numpy
import typer
from PIL import Image

from compro_cli.devices import count_usable_cores
from compro_cli.extraction.detector import Detector
from compro_cli.extraction.encoder import RegionEncoder
from compro_cli.extraction.extractor import run_extraction_tasks
from compro_cli.extraction.graph_cache import resolve_device
from compro_cli.extraction.image_sets import find_images
from compro_cli.extraction.images import read_image
from compro_cli.extraction.tasks import ExtractionTask
from compro_cli.features.boxes import compute_box_iou
from compro_cli.features.statistics import normalize_vectors
from compro_cli.features.store import FeatureStore
from compro_cli.formats.manifests import Precision
from compro_cli.jobs.extract import ExtractJob, run_extract_job
from compro_cli.models.pretrained import WEIGHTS_FILE

IMAGE_COUNTS = {"cpu": 64, "cuda": 8192}
GENERATED_IMAGE_COUNT = 64
CHECKED_IMAGE_COUNT = 16
MIN_COSINE = 0.98
MIN_DETECTION_AGREEMENT = 0.85
MIN_MATCHING_IOU = 0.5


def generate_images(directory):
    """Write JPEGs with about the size and the entropy of COCO's, and return their paths."""
    rng = np.random.default_rng(0)
    paths = [directory / f"generated-{index}.jpg" for index in range(GENERATED_IMAGE_COUNT)]
    for path in paths:
        shapes = Image.fromarray(rng.integers(32, 224, (12, 16, 3), np.uint8)).resize((640, 480))
        Image.fromarray((np.asarray(shapes) + rng.integers(-12, 12, (480, 640, 1))).clip(0, 255).astype(np.uint8)).save(
            path, quality=90
        )
    return paths


def list_detr_layers():
    """Return {layer name: weight shape} for DETR's published checkpoint."""
    backbone = "model.backbone.conv_encoder.model"
    shapes = {f"{backbone}.conv1": (64, 3, 7, 7), f"{backbone}.bn1": (64,)}
    input_size = 64
    for stage, block_count in enumerate((3, 4, 6, 3)):
        size = 64 << stage
        for block in (f"{backbone}.layer{stage + 1}.{index}" for index in range(block_count)):
            for convolution, norm, shape in (
                ("conv1", "bn1", (size, input_size, 1, 1)),
                ("conv2", "bn2", (size, size, 3, 3)),
                ("conv3", "bn3", (4 * size, size, 1, 1)),
                ("downsample.0", "downsample.1", (4 * size, input_size, 1, 1)),
            ):
                shapes |= {f"{block}.{convolution}": shape, f"{block}.{norm}": shape[:1]}
            input_size = 4 * size
    for layer in (f"model.{stack}.layers.{index}" for stack in ("encoder", "decoder") for index in range(6)):
        shapes |= {f"{layer}.fc1": (2048, 256), f"{layer}.fc2": (256, 2048), f"{layer}.final_layer_norm": (256,)}
        for attention in (f"{layer}.self_attn", f"{layer}.encoder_attn"):
            shapes |= {f"{attention}.{name}_proj": (256, 256) for name in ("q", "k", "v", "out")}
            shapes[f"{attention}_layer_norm"] = (256,)
    shapes |= {f"bbox_predictor.layers.{index}": (size, 256) for index, size in enumerate((256, 256, 4))}
    return shapes | {
        "model.input_projection": (256, 2048, 1, 1),
        "model.query_position_embeddings": (100, 256),
        "model.decoder.layernorm": (256,),
        "class_labels_classifier": (92, 256),
    }


def write_random_detr(directory):
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in list_detr_layers().items():
        weight = np.ones(shape) if len(shape) == 1 else rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        weights |= {f"{name}.weight": weight, f"{name}.running_var": np.ones(shape[0])}
        weights |= dict.fromkeys((f"{name}.bias", f"{name}.running_mean"), np.zeros(shape[0]))
    weights["class_labels_classifier.bias"] = 20 * np.eye(92)[1]  # Every query then detects an object.
    safetensors.numpy.save_file(
        {key: value.astype(np.float32) for key, value in weights.items()}, directory / WEIGHTS_FILE
    )
    (directory / "config.json").write_text(json.dumps({"id2label": dict.fromkeys(range(91), "object")}))


def write_random_siglip(directory):
    import torch
    from transformers import SiglipConfig, SiglipModel

    torch.manual_seed(0)
    weights = SiglipModel(SiglipConfig(text_config={"num_hidden_layers": 1})).state_dict()
    safetensors.numpy.save_file({key: value.numpy() for key, value in weights.items()}, directory / WEIGHTS_FILE)


def use_random_weights(stack, directory):
    """Export random weights in place of the published ones, into a cache in `directory`."""
    stack.enter_context(patch.dict(os.environ, XDG_CACHE_HOME=str(directory)))
    for module_name, write_weights in (("detr", write_random_detr), ("siglip", write_random_siglip)):
        model_directory = directory / module_name
        model_directory.mkdir()
        write_weights(model_directory)
        target = f"compro_cli.extraction.graphs.{module_name}.download_model"
        stack.enter_context(patch(target, return_value=model_directory))


def time_extraction(image_directory, output_path, device):
    """Print the rate of the whole job, and that of its pipeline alone between the first and the last result."""
    images = find_images(image_directory)
    tasks = {index: ExtractionTask(image_id, path) for index, (image_id, path) in enumerate(images.items())}
    times = [time.perf_counter() for _ in run_extraction_tasks(tasks, device, len(tasks))]
    # The first results arrive together, after the pipeline has filled.
    steady_times = times[len(times) // 4 :]
    print(f"decoding and models: {(len(steady_times) - 1) / (steady_times[-1] - steady_times[0]):.1f} images a second")

    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    run_extract_job(ExtractJob(images, output_path, device=device))
    cpu_milliseconds = 1000 * (time.process_time() - start_cpu_time) / len(images)
    rate = len(images) / (time.perf_counter() - start_time)
    print(f"file to file, with loading: {rate:.1f} images a second; {cpu_milliseconds:.1f} ms of CPU time each")


def compare_with_reference(image_directory, features_path):
    """Return the mean cosine of the stored features, and the fraction of the reference's detections that are stored."""
    detector = Detector("cpu", precision=Precision.FP32)
    encoder = RegionEncoder("cpu", precision=Precision.FP32)
    cosines = []
    is_detected = []
    with FeatureStore(features_path) as store:
        for image_id, path in islice(find_images(image_directory).items(), CHECKED_IMAGE_COUNT):
            pixels = read_image(path).pixels
            image = store.read_image(image_id)
            boxes = image.get_normalized_boxes()
            (expected_features,) = encoder.encode_regions([pixels], [boxes])
            cosines.extend(np.vecdot(normalize_vectors(image.features), normalize_vectors(expected_features)))
            (expected,) = detector.detect_objects([pixels])
            is_same_label = np.array(expected.labels, str)[:, None] == image.labels
            is_detected.extend(
                (is_same_label & (compute_box_iou(expected.boxes, boxes) > MIN_MATCHING_IOU)).any(axis=1)
            )
    print(f"against fp32: mean cosine {np.mean(cosines):.4f} over {len(cosines)} regions")
    print(f"against fp32: {sum(is_detected)} of {len(is_detected)} detections agree")
    return np.mean(cosines), np.mean(is_detected or [True])


def main(images: Path | None = None, device: str = "auto", image_count: int = 0, random_weights: bool = False):
    """`image_count` repeats or truncates the images. Its default depends on the device."""
    resolved_device = resolve_device(device)
    image_count = image_count or IMAGE_COUNTS[resolved_device.type]
    print(f"{image_count} images on {resolved_device}, with {count_usable_cores()} cores")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if random_weights:
            use_random_weights(stack, directory)
        paths = list(find_images(images).values()) if images else generate_images(directory)
        image_directory = directory / "images"
        image_directory.mkdir()
        for index, path in enumerate(islice(cycle(paths), image_count)):
            (image_directory / f"{index:06}{path.suffix}").symlink_to(path.resolve())
        time_extraction(image_directory, directory / "features.h5", device)
        cosine, detection_agreement = compare_with_reference(image_directory, directory / "features.h5")
    raise typer.Exit(int(not (cosine >= MIN_COSINE and detection_agreement >= MIN_DETECTION_AGREEMENT)))


if __name__ == "__main__":
    typer.run(main)
