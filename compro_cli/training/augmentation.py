"""Samples a training request from an example: a rewrite of its caption, then some of the controls that it satisfies."""

from dataclasses import replace
from random import Random
from typing import Any

from compro_cli.formats.manifests import ModelConfig
from compro_cli.signals.length import LengthSignal
from compro_cli.signals.region_names import locate_names
from compro_cli.signals.region_options import MissingMention
from compro_cli.signals.regions import MAX_SETS, RegionSignal
from compro_cli.signals.registry import create_structure_signals, parse_controls
from compro_cli.signals.request import CaptionRequest, Controls, RegionControl
from compro_cli.signals.tense import TenseSignal
from compro_cli.text.object_phrases import find_object_phrases
from compro_cli.text.words import count_words, normalize_unicode
from compro_cli.training.config import TrainingConfig
from compro_cli.training.dataset import Example, Phrase, Segments, join_segments, split_caption
from compro_cli.training.length_sampling import sample_length_bounds
from compro_cli.training.name_sampling import NameLexicon, sample_name
from compro_cli.training.region_sampling import find_whole_image_index, replace_with_detections, sample_other_regions
from compro_cli.training.rewrites import (
    convert_to_past_tense,
    extract_fragment,
    move_phrase_to_front,
    rewrite_example,
    truncate_caption,
)

# Per phrase, in a row that has names.
_NAME_PROBABILITY = 0.9
_KEEP_UNLOCATED_PROBABILITY = 0.4
_SUBSET_KEEP_PROBABILITY = 0.5


class ExampleAugmenter:
    """Applies each augmentation at random, with its probability in `training_config`."""

    def __init__(self, model_config: ModelConfig, training_config: TrainingConfig, lexicon: NameLexicon) -> None:
        self._model_config = model_config
        self._config = training_config
        self._lexicon = lexicon
        self._structure_signals = create_structure_signals(model_config.length_levels.ranges, model_config.signals)
        self._supports_names = model_config.use_name_tokens and RegionSignal.name in model_config.signals

    def augment_example(self, example: Example, rng: Random) -> tuple[CaptionRequest, Example]:
        """Return a random variant of `example`, as a request and its target."""
        uses_regions = rng.random() >= self._config.drop_regions_probability
        uses_names = self._supports_names and uses_regions and rng.random() < self._config.name_probability
        # Without this, a model that is fine-tuned on plain captions would forget names.
        if uses_names and not example.phrases and self._model_config.optional_signals:
            example = _locate_phrases(example)

        rewritten_example, required_signal = self._rewrite_caption(example, uses_regions, rng)
        set_indices = []
        if uses_regions:
            set_indices = self._select_sets(rewritten_example, allows_subset=rewritten_example is example, rng=rng)
        example = _keep_sets(rewritten_example, set_indices)
        names = [""] * len(set_indices)
        if uses_names and example.phrases:
            example, names = self._name_sets(example, rng)

        controls = self._sample_structure_controls(example, required_signal, rng)
        return self._sample_request(example, controls, names, rng), example

    def _rewrite_caption(self, example: Example, uses_regions: bool, rng: Random) -> tuple[Example, str | None]:
        """Apply at most one rewrite. Also return the signal that must request it, so that it is never the default."""
        config = self._config
        signals = self._model_config.signals
        phrase_count = len(example.phrases)
        draw = rng.random()
        threshold = 0.0
        for rewrite, probability, is_applicable, required_signal in (
            (move_phrase_to_front, config.fronting_probability, uses_regions, None),
            (extract_fragment, config.fragment_probability, uses_regions, LengthSignal.name),
            (truncate_caption, config.truncation_probability, LengthSignal.name in signals, LengthSignal.name),
        ):
            if threshold <= draw < threshold + probability and is_applicable and phrase_count > 1:
                return rewrite_example(example, rewrite, rng.randrange(1, phrase_count)), required_signal
            threshold += probability
        if draw >= 1 - config.past_tense_probability and TenseSignal.name in signals:
            past_segments = convert_to_past_tense(example.segments)
            if past_segments:
                return replace(example, segments=past_segments), TenseSignal.name
        return example, None

    def _select_sets(self, example: Example, allows_subset: bool, rng: Random) -> list[int]:
        """Return the indices of the region sets to request. Users seldom list everything that a caption mentions."""
        set_indices = [
            set_index
            for set_index, region_indices in enumerate(example.region_sets)
            if region_indices or rng.random() < _KEEP_UNLOCATED_PROBABILITY
        ]
        if allows_subset and len(set_indices) > 1 and rng.random() < self._config.subset_probability:
            subset = [set_index for set_index in set_indices if rng.random() < _SUBSET_KEEP_PROBABILITY]
            set_indices = subset or [rng.choice(set_indices)]
        return set_indices[: self._config.max_set_count or None]

    def _name_sets(self, example: Example, rng: Random) -> tuple[Example, list[str]]:
        """Return `example`, in which one noun may be substituted, and each set's name, or "" for an unnamed set."""
        names = [
            sample_name(phrase.text, rng) if not region_indices or rng.random() < _NAME_PROBABILITY else ""
            for phrase, region_indices in zip(example.phrases, example.region_sets, strict=True)
        ]
        if rng.random() < self._config.substitution_probability:
            phrase = rng.choice(example.phrases)
            new_phrase, names[phrase.set_index] = self._lexicon.substitute_name(phrase, rng)
            segments = [new_phrase if segment is phrase else segment for segment in example.segments]
            example = replace(example, segments=segments)
        return example, names

    def _sample_structure_controls(self, example: Example, required_signal: str | None, rng: Random) -> Controls:
        config = self._config
        max_bound = self._model_config.max_length_bound
        row: dict[str, Any] = {}
        for signal in self._structure_signals:
            is_tense = signal.name == TenseSignal.name
            drop_probability = config.drop_tense_probability if is_tense else config.drop_structure_probability
            if signal.name != required_signal and rng.random() < drop_probability:
                continue
            if max_bound and signal.name == LengthSignal.name:
                row |= sample_length_bounds(count_words(example.caption), max_bound, rng)
            else:
                row |= signal.infer_control(example.caption)
        return parse_controls(row, example.image, self._structure_signals)

    def _sample_request(self, example: Example, controls: Controls, names: list[str], rng: Random) -> CaptionRequest:
        """Return the request for `controls` and the sets of `example`, with a random selection of regions."""
        config = self._config
        image = example.image
        region_sets = example.region_sets
        whole_image_index = find_whole_image_index(image)
        if rng.random() < config.detection_probability:
            region_sets = replace_with_detections(region_sets, image)
        if whole_image_index is not None:
            # A name without a location has the whole image as its set, as with `--missing-mention force`.
            region_sets = [
                [whole_image_index]
                if not region_indices or (name and rng.random() < config.drop_location_probability)
                else region_indices
                for region_indices, name in zip(region_sets, names, strict=True)
            ]
        hidden_indices = set(range(len(image.features)))
        hidden_indices.difference_update(sample_other_regions(image, region_sets, config, rng))
        if region_sets:
            region_sets = [region_indices[: config.max_set_size or None] for region_indices in region_sets]
            controls = replace(controls, regions=RegionControl(region_sets, names=names if any(names) else None))
        if rng.random() < config.drop_geometry_probability:
            image = replace(image, boxes=None)  # Some feature files have no boxes.
        return CaptionRequest(image, controls, frozenset(hidden_indices))


def _locate_phrases(example: Example) -> Example:
    """Return `example` with a set for each noun phrase, as `mention` would locate it, or [] if no label matches."""
    if find_whole_image_index(example.image) is None:
        return example
    caption = normalize_unicode(join_segments(example.segments))
    phrases = find_object_phrases(caption)[:MAX_SETS]
    region_sets = locate_names([phrase.name for phrase in phrases], example.image, MissingMention.SKIP)
    segments = split_caption(caption, [(phrase.start, phrase.end) for phrase in phrases])
    return replace(example, region_sets=region_sets, segments=segments)


def _keep_sets(example: Example, set_indices: list[int]) -> Example:
    """Return `example` with only the region sets at `set_indices`. The phrases of the others become plain text."""
    segments: Segments = [
        Phrase(segment.text, set_indices.index(segment.set_index))
        if isinstance(segment, Phrase) and segment.set_index in set_indices
        else join_segments([segment])
        for segment in example.segments
    ]
    return replace(example, region_sets=[example.region_sets[index] for index in set_indices], segments=segments)
