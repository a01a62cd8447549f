from dataclasses import replace

import numpy as np
import pytest
import torch

from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.manifests import LENGTH_LEVELS, ModelSize
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.signals.collator import FIRST_STRUCTURE_GROUP, REST_GROUP, Collator
from compro_cli.signals.registry import SIGNALS
from compro_cli.signals.request import CaptionRequest, Controls, LengthControl, RegionControl
from compro_cli.training.config import TrainingOverrides, resolve_run_config

FEATURE_DIM = 16
ALL_SIGNALS = tuple(SIGNALS)
REGION_SETS = [[0, 1], [2], [3]]  # Regions 4 and 5 are in no set.


def build_model_config(preset, size=ModelSize.BASE, signals=ALL_SIGNALS, feature_dim=FEATURE_DIM, **settings):
    overrides = TrainingOverrides(preset, size, signals, LENGTH_LEVELS["coco"], settings=settings)
    return resolve_run_config(overrides, feature_dim).model


def build_network(preset, **settings):
    torch.manual_seed(0)
    return PromptNetwork(build_model_config(preset, **settings)).eval()


def build_request(signals=ALL_SIGNALS, tense="v", region_count=6, seed=0):
    """Return a request for a random image, with a control for each of `signals`."""
    rng = np.random.default_rng(seed)
    boxes = np.sort(rng.random((region_count, 4), np.float32))
    image = ImageFeatures("x", rng.standard_normal((region_count, FEATURE_DIM), np.float32), boxes, np.ones(2))
    controls = Controls(
        regions=RegionControl(REGION_SETS) if "regions" in signals else None,
        length=LengthControl(9, 11, 1) if "length" in signals else None,
        categorical={"tense": tense} if "tense" in signals else {},
    )
    return CaptionRequest(image, controls)


def perturb_region(request, region_index):
    features = request.image.features.copy()
    features[region_index] += 1
    return replace(request, image=replace(request.image, features=features))


@torch.no_grad()
def encode_prompts(network, *requests):
    """Return the prompt embeddings of `requests`, and the group id of each position."""
    inputs = Collator(network.config).collate_requests(list(requests))
    return network(*map(torch.from_numpy, inputs)).numpy(), inputs.query_group_ids


def find_changed_groups(network, first_request, second_request):
    """Return the group ids of the prompt positions whose embeddings differ between the two requests."""
    first_embeds, group_ids = encode_prompts(network, first_request)
    second_embeds, _ = encode_prompts(network, second_request)
    return set(group_ids[(first_embeds != second_embeds).any(axis=2)].tolist())


def get_structure_groups(network):
    """Return the group ids of the length prompt, the tense prompt and any lead prompt."""
    group_count = 3 if network.config.lead_prompt_length else 2
    return {FIRST_STRUCTURE_GROUP - index for index in range(group_count)}


@pytest.fixture(scope="module", params=["compact", "paper"])
def network(request):
    return build_network(request.param)


@pytest.mark.parametrize(("region_index", "content_groups"), [(1, {1}), (2, {2}), (3, {3}), (5, set())])
def test_region_affects_only_its_content_prompt_and_structure_prompts(network, region_index, content_groups):
    request = build_request()
    changed_groups = find_changed_groups(network, request, perturb_region(request, region_index))
    assert changed_groups == content_groups | get_structure_groups(network)


def test_structure_signal_affects_only_its_prompt(network):
    changed_groups = find_changed_groups(network, build_request(tense="v"), build_request(tense="v-ed"))
    assert changed_groups == {FIRST_STRUCTURE_GROUP - 1}


def test_content_prompt_attends_to_all_regions_without_sets(network):
    request = build_request(signals=("length", "tense"))
    changed_groups = find_changed_groups(network, request, perturb_region(request, 5))
    assert changed_groups == {REST_GROUP} | get_structure_groups(network)


@pytest.mark.parametrize("mask_type", ["none", "no-content"])
def test_ablation_masks_allow_attention_between_sets(mask_type):
    request = build_request()
    network = build_network("compact", mask=mask_type)
    assert find_changed_groups(network, request, perturb_region(request, 2)) > {1, 2, 3}


@pytest.mark.parametrize("mask_type", ["full", "none", "no-content"])
def test_padding_does_not_affect_prompts(mask_type):
    network = build_network("compact", mask=mask_type)
    short_request = build_request(signals=(), region_count=2)
    expected, _ = encode_prompts(network, short_request)
    padded, _ = encode_prompts(network, short_request, build_request(region_count=9, seed=1))
    np.testing.assert_allclose(padded[:1, : expected.shape[1]], expected, atol=1e-5)


@pytest.mark.parametrize("signal", ["regions", "length"])
@pytest.mark.parametrize(
    ("size", "expected_millions"), [(ModelSize.BASE, 39), (ModelSize.MEDIUM, 69), (ModelSize.LARGE, 107)]
)
def test_paper_preset_matches_published_parameter_count(size, expected_millions, signal):
    with torch.device("meta"):
        network = PromptNetwork(build_model_config("paper", size, (signal,), feature_dim=2048))
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == expected_millions


@pytest.mark.parametrize(
    ("signals", "expected_length"), [(("regions",), 40 + 30), (("length",), 40 + 40), (ALL_SIGNALS, 80 + 30)]
)
def test_paper_preset_matches_published_prompt_length(signals, expected_length):
    collator = Collator(build_model_config("paper", signals=signals))
    assert collator.get_prompt_length(build_request(signals)) == expected_length
