"""A batch's inputs and targets. Worker processes run this module, so it must not import torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compro_cli.formats.manifests import ModelConfig
from compro_cli.signals.collator import PADDING_GROUP, Collator, PromptInputs, pad_sequences
from compro_cli.signals.request import CaptionRequest
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.training.dataset import Example
from compro_cli.training.packing import PackedSequences, PrefixTree, pack_trees

_PHRASE_TARGET_WORD_COUNT = 2


class Targets(NamedTuple):
    """The targets of a batch, in flat arrays, because a GPU would be idle during a Python loop over the rows.

    A slot is an index into the flattened `sequences`, and a prompt index is one into the flattened, padded prompts.
    A label is an index into the tokens of the softmax.
    """

    sequences: PackedSequences
    token_targets: np.ndarray  # (2, token_count): a slot, and the label that it should predict.
    sample_targets: np.ndarray  # (3, token_count): the same for sampled captions, and the sample's index in the batch.
    phrase_targets: np.ndarray  # (2, word_count): a prompt index at the end of a content prompt, and its label.
    key_prompt_indices: np.ndarray  # (row_count, set_count): the prompt index of each set's gate key, or PADDING_GROUP.
    gate_targets: np.ndarray  # (4, token_count): a token's slot, its row, its id, and its set index + 1, or 0 for none.


class Batch(NamedTuple):
    inputs: PromptInputs  # Its `features` are indices into a FeatureFile's matrix.
    targets: Targets
    # Supervised training does not read these two, so TrainingCollator leaves them empty for it.
    requests: list[CaptionRequest]
    examples: list[Example]

    @property
    def row_count(self) -> int:
        return len(self.inputs.query_ids)


class BatchBuilder:
    """Builds the batches of a model with `model_config`, whose softmax is over `softmax_token_ids`, with EOS last."""

    def __init__(self, model_config: ModelConfig, tokenizer: WordTokenizer, softmax_token_ids: list[int]) -> None:
        self._collator = Collator(model_config, tokenizer)
        self._tokenizer = tokenizer
        self._phrase_word_count = min(_PHRASE_TARGET_WORD_COUNT, model_config.content_prompt_length)
        self._eos_token_id = softmax_token_ids[-1]
        self._label_by_token_id = np.full(self._eos_token_id + 1, -1)
        self._label_by_token_id[softmax_token_ids] = np.arange(len(softmax_token_ids))

    def count_positions(self, request: CaptionRequest, example: Example) -> int:
        """Return the length of the prompt of `request` followed by the caption of `example`."""
        return self._collator.get_prompt_length(request) + sum(map(len, self._encode_caption(example)))

    def build_batch(self, requests: list[CaptionRequest], examples: list[Example]) -> Batch:
        """Return the batch in which each of `requests` has the corresponding one of `examples` as its target."""
        inputs = self._collator.collate_requests(requests)
        return Batch(inputs, self.build_targets(inputs, examples), requests, examples)

    def build_targets(
        self, inputs: PromptInputs, examples: list[Example], samples_by_row: Sequence[list[list[int]]] = ()
    ) -> Targets:
        """Return the targets of `examples`, and of each row's sampled captions in `samples_by_row`, as GPT-2 ids."""
        padded_prompt_length = inputs.query_ids.shape[1]
        word_tokens_by_row = list(map(self._encode_caption, examples))
        captions_by_row = [
            [[token_id for token_ids in word_tokens for token_id in token_ids], *samples]
            for word_tokens, samples in zip(word_tokens_by_row, samples_by_row or [[]] * len(examples), strict=True)
        ]
        trees = list(map(PrefixTree, inputs.prompt_lengths.tolist(), captions_by_row))
        sequences, start_slots = pack_trees(trees, padded_prompt_length)

        token_targets: list[tuple[int, ...]] = []
        sample_targets: list[tuple[int, ...]] = []
        phrase_targets: list[tuple[int, ...]] = []
        gate_targets: list[tuple[int, ...]] = []
        key_prompt_indices = []
        for row_index, example in enumerate(examples):
            # Each slot of a path predicts the caption's next token, or EOS.
            target_pairs, *sample_pairs = (
                [
                    (start_slots[row_index] + node, token_id)
                    for node, token_id in zip(path, [*caption, self._eos_token_id], strict=True)
                ]
                for path, caption in zip(trees[row_index].paths, captions_by_row[row_index], strict=True)
            )
            token_targets += target_pairs
            for sample_index, pairs in enumerate(sample_pairs, start=row_index * len(sample_pairs)):
                sample_targets += [(*pair, sample_index) for pair in pairs]
            key_indices = row_index * padded_prompt_length + inputs.get_key_positions(row_index)
            key_prompt_indices.append(key_indices)
            for phrase in example.phrases:
                phrase_targets += self._build_phrase_targets(int(key_indices[phrase.set_index]), phrase.text)
            if example.phrases:
                token_slots = [slot for slot, _ in target_pairs[1:]]
                gate_targets += _build_gate_targets(row_index, token_slots, word_tokens_by_row[row_index], example)
        return Targets(
            sequences,
            self._convert_to_labels(_stack_columns(token_targets, 2)),
            self._convert_to_labels(_stack_columns(sample_targets, 3)),
            self._convert_to_labels(_stack_columns(phrase_targets, 2)),
            pad_sequences(key_prompt_indices, PADDING_GROUP),
            _stack_columns(gate_targets, 4),
        )

    def _encode_caption(self, example: Example) -> list[list[int]]:
        return list(map(self._tokenizer.encode_words, example.caption.split()))

    def _build_phrase_targets(self, key_index: int, phrase_text: str) -> list[tuple[int, ...]]:
        """Pair the content prompt's last positions, up to `key_index`, with the last words' first tokens."""
        last_words = phrase_text.lower().split()[::-1][: self._phrase_word_count]
        return [(key_index - offset, self._tokenizer.encode_words(word)[0]) for offset, word in enumerate(last_words)]

    def _convert_to_labels(self, targets: np.ndarray) -> np.ndarray:
        """Replace the token ids in `targets[1]` with labels, and omit each target that the softmax lacks."""
        targets[1] = self._label_by_token_id[targets[1]]
        return np.ascontiguousarray(targets[:, targets[1] >= 0])


def _build_gate_targets(
    row_index: int, token_slots: list[int], word_tokens: list[list[int]], example: Example
) -> list[tuple[int, ...]]:
    # There may be more set indices than words, for final punctuation that the caption omits.
    words = zip(word_tokens, example.compute_word_set_indices(), strict=False)
    tokens = ((token_id, set_index + 1) for token_ids, set_index in words for token_id in token_ids)
    return [(slot, row_index, *token) for slot, token in zip(token_slots, tokens, strict=True)]


def _stack_columns(columns: list[tuple[int, ...]], field_count: int) -> np.ndarray:
    return np.array(columns, np.int64).reshape(-1, field_count).T.copy()
