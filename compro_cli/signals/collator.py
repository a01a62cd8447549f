"""Collates requests into the prompt network's inputs, for both training and the engine.

Every region and every prompt position has an attention group, from which the network derives its attention mask.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.graph_io import PromptTensor, SorterTensor
from compro_cli.formats.manifests import ModelConfig
from compro_cli.signals.base import StructureSignal
from compro_cli.signals.length import LengthSignal
from compro_cli.signals.registry import create_structure_signals
from compro_cli.signals.request import CaptionRequest, Controls
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.text.words import count_words

REST_GROUP = 0  # The regions that are in no set. Set i is group i + 1.
PADDING_GROUP = -1
FIRST_STRUCTURE_GROUP = -2  # Structure prompt i is group -2 - i, and the lead prompt follows them.
NO_NAME_TOKEN = -1
_MAX_SHORT_WORDS = 11
_MIN_SENTENCE_WORDS = 5
_CHARS_PER_WORD = 5  # The mean in captions, with the space.


class SorterInputs(NamedTuple):
    """The inputs of the sorting network. SorterTensor gives their shapes."""

    features: np.ndarray
    normalized_boxes: np.ndarray
    membership_mask: np.ndarray

    def to_graph_inputs(self) -> dict[str, np.ndarray]:
        return {
            SorterTensor.FEATURES: self.features,
            SorterTensor.NORMALIZED_BOXES: self.normalized_boxes,
            SorterTensor.MEMBERSHIP_MASK: self.membership_mask,
        }


class PromptInputs(NamedTuple):
    """The inputs of the prompt network. PromptTensor gives their shapes."""

    features: np.ndarray  # Or their indices, if the requests were collated with a FeatureTable.
    normalized_boxes: np.ndarray
    region_group_ids: np.ndarray
    query_ids: np.ndarray
    query_group_ids: np.ndarray
    name_token_ids: np.ndarray

    @property
    def prompt_lengths(self) -> np.ndarray:
        return (self.query_group_ids != PADDING_GROUP).sum(axis=1)

    def get_content_positions(self, row_index: int, set_index: int) -> np.ndarray:
        return np.flatnonzero(self.query_group_ids[row_index] == set_index + 1)

    def get_key_positions(self, row_index: int) -> np.ndarray:
        """Return the last position of each set's content prompt, from which the gate computes that set's key."""
        group_ids = self.query_group_ids[row_index]
        next_group_ids = np.append(group_ids[1:], PADDING_GROUP)
        return np.flatnonzero((group_ids > REST_GROUP) & (group_ids != next_group_ids))

    def split_features(self) -> tuple[np.ndarray, "PromptInputs"]:
        """Return the features as the array of a FeatureTable, and these inputs with indices into it."""
        table = self.features.reshape(-1, self.features.shape[2])
        return table, self._replace(features=np.arange(len(table)).reshape(self.region_group_ids.shape))

    def to_graph_inputs(self) -> dict[str, np.ndarray]:
        """Return the inputs of the graph, for which `features` must be indices."""
        return {
            PromptTensor.FEATURE_INDICES: self.features,
            PromptTensor.NORMALIZED_BOXES: self.normalized_boxes,
            PromptTensor.REGION_GROUP_IDS: self.region_group_ids,
            PromptTensor.QUERY_IDS: self.query_ids,
            PromptTensor.QUERY_GROUP_IDS: self.query_group_ids,
            PromptTensor.NAME_TOKEN_IDS: self.name_token_ids,
        }

    def to_sorter_inputs(self) -> SorterInputs:
        # The regions of the sets precede all others.
        region_count = (self.region_group_ids > REST_GROUP).sum(axis=1).max()
        set_group_ids = np.arange(1, self.region_group_ids.max() + 1)
        membership_mask = self.region_group_ids[:, None, :region_count] == set_group_ids[:, None]
        return SorterInputs(
            self.features[:, :region_count], self.normalized_boxes[:, :region_count], membership_mask.astype(np.float32)
        )


class FeatureTable:
    """The region features of several requests, in which an image that they share is stored once."""

    def __init__(self, requests: Iterable[CaptionRequest]) -> None:
        # The table references the images, so that their object ids stay unique.
        self._images = {id(request.image): request.image for request in requests}
        region_counts = (len(image.features) for image in self._images.values())
        self._offsets = dict(zip(self._images, accumulate(region_counts, initial=0), strict=False))

    def get_offset(self, image: ImageFeatures) -> int:
        return self._offsets[id(image)]

    def to_array(self, dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):  # A feature beyond float16's range fails its rows, with an error.
            return np.concatenate([image.features for image in self._images.values()], dtype=dtype)


class Collator:
    """Lays out a prompt as one sub-prompt per structure signal, one per region set, and the lead, right-padded.

    With `use_name_tokens`, a set's sub-prompt starts with the tokens of its name, which `tokenizer` encodes. With a
    `max_length_bound`, the length sub-prompt has one half for min_words and one for max_words.
    """

    def __init__(self, config: ModelConfig, tokenizer: WordTokenizer | None = None) -> None:
        self._config = config
        self._tokenizer = tokenizer if config.use_name_tokens else None
        self._structure_signals = create_structure_signals(config.length_levels.ranges, config.signals)
        # The order of allocation determines the rows of the stored query embeddings.
        self.query_count = 0
        self._content_query_ids = self._allocate_query_ids(config.content_prompt_length)
        self._lead_query_ids = self._allocate_query_ids(config.lead_prompt_length)
        self._name_query_ids = self._allocate_query_ids(int(config.use_name_tokens))
        self._structure_query_ids = list(map(self._allocate_structure_query_ids, self._structure_signals))
        # Without structure signals, ComPro keeps one constant structure prompt.
        self._constant_query_ids = self._allocate_query_ids(
            0 if self._structure_signals else config.structure_prompt_length
        )
        self._fixed_length = (
            max(1, len(self._structure_signals)) * config.structure_prompt_length + config.lead_prompt_length
        )

    def _allocate_query_ids(self, count: int) -> list[int]:
        self.query_count += count
        return list(range(self.query_count - count, self.query_count))

    def _allocate_structure_query_ids(self, signal: StructureSignal[Any]) -> list[list[int]]:
        """Return the query ids of each class of `signal`, or of each min_words and then each max_words."""
        config = self._config
        length = config.structure_prompt_length
        if self._uses_bounds(signal):
            lengths = [length // 2] * config.max_length_bound + [length - length // 2] * config.max_length_bound
        else:
            lengths = [length] * (signal.class_count + config.optional_signals)  # The last class is "off".
        return list(map(self._allocate_query_ids, lengths))

    def _uses_bounds(self, signal: StructureSignal[Any]) -> bool:
        return self._config.max_length_bound > 0 and isinstance(signal, LengthSignal)

    def collate_requests(
        self, requests: list[CaptionRequest], feature_table: FeatureTable | None = None
    ) -> PromptInputs:
        region_layouts = (self._layout_regions(request, feature_table) for request in requests)
        features, boxes, region_group_ids = zip(*region_layouts, strict=True)
        layouts = (self._layout_prompt(request.controls) for request in requests)
        query_ids, query_group_ids, name_token_ids = zip(*layouts, strict=True)
        return PromptInputs(
            pad_sequences(features, 0),
            pad_sequences(boxes, 0),
            pad_sequences(region_group_ids, PADDING_GROUP),
            pad_sequences(query_ids, 0),
            pad_sequences(query_group_ids, PADDING_GROUP),
            pad_sequences(name_token_ids, NO_NAME_TOKEN),
        )

    def get_prompt_length(self, request: CaptionRequest) -> int:
        content_length = len(self._content_query_ids) * max(1, len(request.controls.region_sets))
        return self._fixed_length + content_length + sum(map(len, self._encode_names(request.controls)))

    def _encode_names(self, controls: Controls) -> list[list[int]]:
        """Return the token ids of each region set's name, which are empty for an unnamed set."""
        names = controls.regions and controls.regions.names
        if not (names and self._tokenizer):
            return [[]] * len(controls.region_sets)
        return [self._tokenizer.encode_words(name) if name else [] for name in names]

    def _layout_regions(
        self, request: CaptionRequest, feature_table: FeatureTable | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the features, boxes and groups of each set's regions, followed by those of the remaining regions."""
        image = request.image
        sets = request.controls.region_sets
        indices = [index for region_indices in sets for index in region_indices]
        group_ids = [group_id for group_id, region_indices in enumerate(sets, start=1) for _ in region_indices]
        indices += sorted(set(range(len(image.features))).difference(indices, request.private_region_indices))
        group_ids += [REST_GROUP] * (len(indices) - len(group_ids))
        boxes = (
            image.get_normalized_boxes()[indices]
            if self._config.use_geometry
            else np.zeros((len(indices), 4), np.float32)
        )
        features = np.add(indices, feature_table.get_offset(image)) if feature_table else image.features[indices]
        return features, boxes, np.array(group_ids, np.int64)

    def _layout_prompt(self, controls: Controls) -> np.ndarray:
        """Return the query id, the group and the name token id of each prompt position, shape (3, prompt_length)."""
        structure_prompts = [
            self._select_structure_query_ids(signal, query_ids, controls)
            for signal, query_ids in zip(self._structure_signals, self._structure_query_ids, strict=True)
        ] or [self._constant_query_ids]
        positions = [
            (query_id, FIRST_STRUCTURE_GROUP - index, NO_NAME_TOKEN)
            for index, query_ids in enumerate(structure_prompts)
            for query_id in query_ids
        ]
        for group_id, token_ids in list(enumerate(self._encode_names(controls), start=1)) or [(REST_GROUP, [])]:
            positions += [(self._name_query_ids[0], group_id, token_id) for token_id in token_ids]
            positions += [(query_id, group_id, NO_NAME_TOKEN) for query_id in self._content_query_ids]
        lead_group_id = FIRST_STRUCTURE_GROUP - len(structure_prompts)
        positions += [(query_id, lead_group_id, NO_NAME_TOKEN) for query_id in self._lead_query_ids]
        return np.array(positions, np.int64).T

    def _select_structure_query_ids(
        self, signal: StructureSignal[Any], query_ids: list[list[int]], controls: Controls
    ) -> list[int]:
        if self._uses_bounds(signal):
            max_bound = self._config.max_length_bound
            min_words, max_words = _compute_length_bounds(controls, max_bound)
            return query_ids[min_words - 1] + query_ids[max_bound + max_words - 1]
        control = signal.get_control(controls)
        return query_ids[-1 if control is None else signal.get_class_index(control)]


def _compute_length_bounds(controls: Controls, max_bound: int) -> tuple[int, int]:
    """Return the min_words and max_words to prompt with, each at most `max_bound`."""
    min_words = controls.length.min_words if controls.length else 1
    max_words = controls.length.max_words if controls.length else max_bound
    if controls.text.max_chars is not None:
        # The model does not count characters, so it is asked for about as many words as fit.
        required_words = count_words(" ".join([controls.text.prefix, *controls.required_names]))
        max_words = min(max_words, max(min_words, required_words, (controls.text.max_chars + 1) // _CHARS_PER_WORD))
    if max_words <= _MAX_SHORT_WORDS and not (controls.length and controls.length.has_min_words):
        # Asked for 1 to 8 words about one set, the model writes only its noun phrase: "A dog".
        min_words = max(1, min(_MIN_SENTENCE_WORDS, max_words - 1))
    return min(min_words, max_bound), min(max_words, max_bound)


def pad_sequences(sequences: Sequence[np.ndarray], padding_value: int) -> np.ndarray:
    """Stack `sequences`, right-padding their first axis with `padding_value`."""
    shape = (len(sequences), max(map(len, sequences)), *sequences[0].shape[1:])
    batch = np.full(shape, padding_value, sequences[0].dtype)
    for index, sequence in enumerate(sequences):
        batch[index, : len(sequence)] = sequence
    return batch
