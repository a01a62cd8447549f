"""The tests that depend on what the base starter writes."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from compro_cli.api import Model, Search
from compro_cli.assets import STARTERS
from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig
from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import ModelSize
from compro_cli.jobs.demo import DEMO_FEATURES_PATH
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.signals.collator import PADDING_GROUP, Collator
from compro_cli.signals.request import CaptionRequest, Controls, LengthControl, RegionControl
from compro_cli.text.tagging import TENSES
from compro_cli.text.words import FUNCTION_WORDS
from tests.cli import run_cli

pytestmark = pytest.mark.slow

EXPECTED_ROWS = json.loads((Path(__file__).with_name("starters") / "expected.json").read_text())
EXPECTED_ARRAYS = np.load(Path(__file__).with_name("starters") / "expected.npz")
MAN = [[0, 62, 339, 510]]
COAT = [[0, 125, 260, 512]]
CAMERA = [[240, 130, 325, 190]]
FIELD = [[300, 240, 512, 512]]


@pytest.fixture(scope="module")
def caption_photographer(starter_bundle):
    model = Model(starter_bundle, device="cpu")

    def caption_rows(rows, **search_options):
        controls = pa.Table.from_struct_array(pa.array([{"image_id": "photographer"} | row for row in rows]))
        return model.caption(DEMO_FEATURES_PATH, controls, search=Search(**search_options)).to_pylist()

    return caption_rows


def get_grounded_phrases(row):
    return {span["set"]: row["caption"][span["start"] : span["end"]] for span in row["grounding"]}


def test_starters_are_complete_and_within_size_limit():
    for size in ModelSize:
        manifest = Checkpoint.load(STARTERS / size).manifest
        assert manifest.config.size == size
        assert manifest.trained and manifest.config.has_gate and manifest.config.has_sorter
    assert sum(path.stat().st_size for path in STARTERS.glob("*/*")) <= 53e6


def test_demo_files_can_be_captioned(starter_bundle, tmp_path):
    assert "photographer" in run_cli("demo", "-o", tmp_path).stdout
    run_cli("caption", tmp_path / "feats.h5", tmp_path / "controls.parquet", "-o", tmp_path / "out.parquet")
    captions = [
        row["caption"]
        for row in pq.read_table(tmp_path / "out.parquet").to_pylist()
        if row["image_id"] == "photographer"
    ]
    assert captions
    assert all("man" in caption.lower() for caption in captions)


def test_captions_satisfy_word_ranges_and_end_on_phrases(caption_photographer):
    ranges = [(1, 1), (2, 2), (3, 3), (1, 5), (7, 7), (13, 13), (25, 25), (20, 60)]
    for row in caption_photographer([{"min_words": minimum, "max_words": maximum} for minimum, maximum in ranges]):
        assert row["min_words"] <= len(row["caption"].split()) == row["n_words"] <= row["max_words"]
        assert row["length_ok"]
        assert row["caption"].split()[-1] not in FUNCTION_WORDS


def test_length_scores_are_measured_under_paper_rule(caption_photographer):
    long, short = caption_photographer([{"min_words": 25, "max_words": 25}, {"max_words": 2}], length_rule="paper")
    assert long["length_ok"] == (long["n_words"] == 25)
    assert (short["n_words"], short["length_ok"]) == (2, True)
    assert long["tense_ok"] is long["region_nw"] is None


def test_captions_have_requested_tense(caption_photographer):
    assert tuple(row["tense_found"] for row in caption_photographer([{"tense": tense} for tense in TENSES])) == TENSES


def test_captions_follow_set_order_and_are_grounded(caption_photographer):
    forward, backward = map(
        get_grounded_phrases, caption_photographer([{"boxes": [MAN, CAMERA]}, {"boxes": [CAMERA, MAN]}])
    )
    assert list(forward) == list(backward) == [0, 1]
    assert ["man" in phrase.split() for phrase in (*forward.values(), *backward.values())] == [True, False, False, True]


def test_unordered_sets_give_same_caption_in_any_input_order(caption_photographer):
    rows = caption_photographer([{"boxes": list(sets), "ordered": False} for sets in permutations([MAN, COAT, FIELD])])
    assert len({row["caption"] for row in rows}) == 1
    for row in rows:
        assert [row["boxes"][index] for index in row["region_order"]] == [MAN, COAT, FIELD]
        assert "man" in get_grounded_phrases(row)[row["boxes"].index(MAN)]


def build_expected_request(row_index):
    """Return the request from which row `row_index` of the expected inputs was collated."""
    row = EXPECTED_ROWS[row_index]
    group_ids = EXPECTED_ARRAYS["region_groups"][row_index]
    is_region = group_ids != PADDING_GROUP
    features, boxes = (
        EXPECTED_ARRAYS[name][row_index, is_region].astype(np.float32) for name in ("features", "corners")
    )
    sets = [np.flatnonzero(group_ids == set_index + 1).tolist() for set_index in range(len(row["names"]))]
    controls = Controls(
        regions=RegionControl(sets, names=row["names"]) if sets else None,
        length=LengthControl(row["min_words"], row["max_words"], 0),
        categorical={"tense": row["tense"]} if row["tense"] else {},
    )
    return CaptionRequest(ImageFeatures("expected", features, boxes, np.ones(2)), controls)


def test_collator_matches_expected_layout(starter_bundle):
    bundle = Bundle.load(starter_bundle)
    requests = list(map(build_expected_request, range(len(EXPECTED_ROWS))))
    inputs = Collator(bundle.config, bundle.load_tokenizer()).collate_requests(requests)
    np.testing.assert_array_equal(inputs.region_group_ids, EXPECTED_ARRAYS["region_groups"])
    np.testing.assert_array_equal(inputs.query_ids, EXPECTED_ARRAYS["variables"])
    np.testing.assert_array_equal(inputs.query_group_ids, EXPECTED_ARRAYS["variable_groups"])
    np.testing.assert_array_equal(inputs.name_token_ids, EXPECTED_ARRAYS["name_token_ids"])


@pytest.mark.parametrize("size", ModelSize)
def test_starter_prompts_match_expected_prompts(size, starter_bundle):
    names = ("features", "corners", "region_groups", "variables", "variable_groups", "name_token_ids")
    inputs = [torch.from_numpy(EXPECTED_ARRAYS[name]) for name in names]
    # Rows with names need GPT-2's embeddings, and the tests download only those of the base size.
    is_base = size is ModelSize.BASE
    token_embeddings = torch.from_numpy(np.load(Bundle.load(starter_bundle).token_embeddings_path)) if is_base else None
    with torch.no_grad():
        actual = Checkpoint.load(STARTERS / size).network(inputs[0].float(), *inputs[1:], token_embeddings).numpy()
    is_compared = EXPECTED_ARRAYS["variable_groups"] != PADDING_GROUP
    is_compared &= is_base | (EXPECTED_ARRAYS["name_token_ids"] < 0).all(axis=1, keepdims=True)
    np.testing.assert_allclose(actual[is_compared], EXPECTED_ARRAYS[f"{size}_prompts"][is_compared], atol=1e-3)


def test_base_captions_match_expected_captions(starter_bundle):
    engine = load_engine(Bundle.load(starter_bundle), EngineConfig.from_options("cpu"))
    requests = list(map(build_expected_request, range(len(EXPECTED_ROWS))))
    (outputs,) = engine.generate_batches(requests, Search(no_repeat=0))
    actual = [outputs[index].hypotheses[0].text for index in range(len(requests))]
    assert actual == [row["base"] for row in EXPECTED_ROWS]


def test_names_are_placed_fluently(caption_photographer):
    mentions = [["Eileen Collins", "theremin"], ["ocelot", "okapi"]]
    proper, common = caption_photographer([{"boxes": [MAN, FIELD], "mention": names} for names in mentions])
    assert proper["caption"].startswith("Eileen Collins ")
    assert proper["regions_named"] == common["regions_named"] == [True, True]
    assert " a o" not in f" {common['caption'].lower()}"


def test_short_limit_with_one_name_gives_more_than_its_noun_phrase(caption_photographer):
    rows = caption_photographer(
        [{"mention": ["man"], "max_words": 8, "max_chars": None}, {"mention": ["man"], "max_chars": 40}]
    )
    assert all(row["n_words"] >= 4 and row["compliant"] for row in rows)
