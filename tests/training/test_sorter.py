from copy import deepcopy

import numpy as np
import pytest
import torch

from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import write_features
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.models.sorter import apply_sinkhorn
from compro_cli.signals.collator import Collator
from compro_cli.training.config import TrainingOverrides, resolve_run_config
from compro_cli.training.dataset import Example, build_request
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.sorter import train_sorter
from tests.cli import format_json_lines
from tests.training.runs import SMALL_MODEL, read_dataset

FEATURE_DIM = 8
REGION_COUNT = 3


def generate_images(image_count, rng):
    """Return images with random features and boxes."""
    images = []
    for image_index in range(image_count):
        features = rng.standard_normal((REGION_COUNT, FEATURE_DIM), np.float32)
        top_left = rng.uniform(0, 80, (REGION_COUNT, 2)).astype(np.float32)
        boxes = np.hstack([top_left, top_left + 20])
        images.append(ImageFeatures(str(image_index), features, boxes, np.array([100, 100])))
    return images


def get_left_to_right_order(image):
    return image.boxes[:, 0].argsort().tolist()


@torch.no_grad()
def compute_order_accuracy(network, images):
    """Return the fraction of `images` whose regions the sorter orders from left to right."""
    region_sets = [[region_index] for region_index in range(REGION_COUNT)]
    requests = [build_request(Example(image, region_sets, ["Shapes"])) for image in images]
    inputs = Collator(network.config).collate_requests(requests).to_sorter_inputs()
    logits = network.eval().compute_position_logits(*map(torch.from_numpy, inputs))
    set_mask = torch.ones(len(images), REGION_COUNT, dtype=torch.bool)
    predicted_orders = apply_sinkhorn(logits, set_mask).argmax(dim=1).tolist()
    return np.mean(np.equal(predicted_orders, list(map(get_left_to_right_order, images))).all(axis=1))


@pytest.mark.slow
def test_train_sorter_learns_left_to_right_order(tmp_path):
    rng = np.random.default_rng(0)
    train_images = generate_images(256, rng)
    test_images = generate_images(100, rng)
    write_features(tmp_path / "feats.h5", train_images, "synthetic")
    rows = [
        {"image_id": image.image_id, "regions": get_left_to_right_order(image), "reference": "Shapes"}
        for image in train_images
    ]
    (tmp_path / "rows.jsonl").write_text(format_json_lines(rows))
    settings = SMALL_MODEL | {"sorter_epochs": 10, "head_learning_rate": 5e-3}
    config = resolve_run_config(TrainingOverrides(settings=settings), FEATURE_DIM)
    torch.manual_seed(0)
    network = PromptNetwork(config.model)
    assert compute_order_accuracy(network, test_images) < 0.4

    dataset, matrix = read_dataset(tmp_path / "feats.h5", tmp_path / "rows.jsonl", config.model, tmp_path)
    train_sorter(network, dataset, DeviceFeatures(matrix, torch.device("cpu")), config.training)

    assert compute_order_accuracy(network, test_images) > 0.75


def test_train_sorter_does_not_depend_on_global_rng_state(starter_checkpoint, dataset_and_matrix, features):
    config = resolve_run_config(TrainingOverrides(), starter_checkpoint.manifest.config.feature_dim)
    networks = [deepcopy(starter_checkpoint.network) for _ in range(2)]
    for seed, network in enumerate(networks):
        torch.manual_seed(seed)
        train_sorter(network, dataset_and_matrix[0], features, config.training)
    torch.testing.assert_close(*(network.sorter.state_dict() for network in networks), atol=0, rtol=0)
