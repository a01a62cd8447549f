from random import Random

import numpy as np
import pytest

from compro_cli.features.image_features import EMPTY_LABEL, ImageFeatures
from compro_cli.text.names import count_leading_names
from compro_cli.text.tagging import classify_tense
from compro_cli.text.words import count_words
from compro_cli.training.augmentation import ExampleAugmenter
from compro_cli.training.config import TrainingOverrides, resolve_run_config
from compro_cli.training.dataset import Example
from compro_cli.training.length_sampling import sample_length_bounds
from compro_cli.training.name_sampling import NameLexicon
from tests.training.runs import FEATURE_DIM, NO_REGULARIZATION, parse_segments

# The whole image, two detections, and three annotated boxes, of which the first matches the dog.
BOXES = [[0, 0, 99, 99], [0, 0, 40, 40], [60, 0, 90, 20], [0, 0, 40, 42], [0, 50, 99, 99], [50, 0, 55, 30]]
IMAGE = ImageFeatures(
    "park", np.arange(6), np.array(BOXES, np.float32), np.array([99, 99]), ["image", "dog", "kite", *[EMPTY_LABEL] * 3]
)
EXAMPLE = Example(IMAGE, [[3], [4], [5]], parse_segments("|A brown dog| runs on |the grass| near |two trees|."))
LEXICON = NameLexicon(["ocelot"], ["Eileen", "Collins"])


def sample_rows(example=EXAMPLE, row_count=300, preset="compact", **settings):
    """Return (request, target example) for `row_count` augmentations of `example`."""
    config = resolve_run_config(TrainingOverrides(preset, settings=settings), FEATURE_DIM)
    augmenter = ExampleAugmenter(config.model, config.training, LEXICON)
    rng = Random(0)
    return [augmenter.augment_example(example, rng) for _ in range(row_count)]


def test_augmented_captions_satisfy_their_controls():
    for request, example in sample_rows():
        controls = request.controls
        assert count_leading_names(example.caption, controls.required_names)[0] == len(controls.required_names)
        assert [phrase.set_index for phrase in example.phrases] == list(range(len(controls.region_sets)))
        if controls.length:
            assert controls.length.min_words <= count_words(example.caption) <= controls.length.max_words
        if controls.categorical:
            assert controls.categorical["tense"] == classify_tense(example.caption)


def test_short_and_past_rewrites_keep_the_control_that_requests_them():
    rows = sample_rows(drop_structure=1, fronted=0, fragments=0.2, truncated=0.2, named=0)
    for request, example in rows:
        is_short = count_words(example.caption) < count_words(EXAMPLE.caption)
        assert (request.controls.length is not None) == is_short
        assert bool(request.controls.categorical) == (" ran " in example.caption)
    assert {"A brown dog", "Two trees"} < {example.caption for _, example in rows}


def test_signals_are_dropped_at_the_preset_rates():
    controls = [request.controls for request, _ in sample_rows(row_count=1000, fragments=0, truncated=0, past=0)]
    rates = np.mean(
        [[bool(c.regions), bool(c.required_names), bool(c.length), bool(c.categorical)] for c in controls], 0
    )
    assert rates == pytest.approx([0.7, 0.7 * 0.45, 0.65, 0.45], abs=0.04)


def test_fronting_keeps_phrases_aligned_with_regions_and_hides_other_boxes():
    example = Example(IMAGE, [[3], [4]], parse_segments("|A dog| runs on |the grass| ."))
    settings = NO_REGULARIZATION | {"fronted": 1, "hide_boxes": 1, "drop_detections": 0, "detected": 1}
    ((request, example),) = sample_rows(example, row_count=1, **settings)
    assert example.caption == "On the grass, a dog runs"
    assert request.controls.region_sets == [[4], [1]]
    assert set(range(6)) - request.private_region_indices == {0, 2}


def test_substitution_changes_the_caption_and_the_name():
    rows = sample_rows(**NO_REGULARIZATION | {"named": 1, "substituted": 1})
    names_by_caption = {example.caption: request.controls.regions.names for request, example in rows}
    assert names_by_caption["A brown ocelot runs on the grass near two trees"][0] == "ocelot"
    assert names_by_caption["Eileen runs on the grass near two trees"][0] == "Eileen"
    assert all(caption.endswith("two trees") for caption in names_by_caption)


def test_plain_caption_gets_names_that_are_located_by_label():
    example = Example(IMAGE, [], ["A puppy runs on the grass"])
    rows = sample_rows(example, **NO_REGULARIZATION | {"named": 1, "drop_tense": 1, "drop_location": 0})
    assert {str(request.controls.region_sets) for request, _ in rows} == {"[[1]]", "[[1], [0]]"}
    assert ["puppy", "grass"] in [request.controls.regions.names for request, _ in rows]


def test_paper_preset_does_not_augment():
    for request, example in sample_rows(row_count=20, preset="paper"):
        assert example.caption == EXAMPLE.caption
        assert request.controls.region_sets == EXAMPLE.region_sets
        assert request.private_region_indices <= {3, 4, 5}
        assert (request.controls.length.min_words, request.controls.length.max_words) == (9, 11)


@pytest.mark.parametrize("max_bound", [4, 26, 100])
def test_sample_length_bounds_contain_the_word_count(max_bound):
    rng = Random(0)
    for word_count in [*range(1, 121)] * 10:
        bounds = sample_length_bounds(word_count, max_bound, rng)
        assert 1 <= bounds["min_words"] <= word_count <= bounds.get("max_words", word_count)


def test_name_lexicon_takes_singular_nouns_and_words_that_are_always_capitalized():
    lexicon = NameLexicon.from_examples([EXAMPLE], ["ĠEileen", "ĠHouse", "Ġhouse", "Collins", "ĠBob"])
    assert lexicon == NameLexicon(["dog", "image", "kite"], ["Eileen"])
