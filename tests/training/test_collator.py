import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from compro_cli.models.gpt2 import EOS_TOKEN_ID
from compro_cli.training.collator import Bucket, TrainingCollator
from compro_cli.training.config import replace_fields
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.name_sampling import NameLexicon


def test_word_tokenizer_encodes_special_tokens_as_text_after_pickling(word_tokenizer):
    unpickled_tokenizer = pickle.loads(pickle.dumps(word_tokenizer))
    assert EOS_TOKEN_ID not in unpickled_tokenizer.encode_words("<|endoftext|>")


def test_gate_targets_label_each_token_with_its_set(batch, word_tokenizer):
    # Only row 1, "A cup stands on a table", has spans.
    slots, row_indices, token_ids, labels = batch.targets.gate_targets.tolist()
    assert row_indices == [1] * 6
    assert np.diff(slots).tolist() == [1] * 5
    assert token_ids == word_tokenizer.encode_words("A cup stands on a table")
    assert labels == [1, 1, 0, 0, 2, 2]


def test_collate_bucket_groups_rows_of_similar_length(batch, batch_builder, reinforce_config):
    config = replace_fields(reinforce_config.training, batch_size=8)
    collator = TrainingCollator(reinforce_config.model, config, batch_builder, NameLexicon([], []))
    batches = collator.collate_bucket(Bucket(list(map(pickle.dumps, batch.examples * 4)), step=0))
    lengths = sorted(list(map(batch_builder.count_positions, batch.requests, batch.examples)) for batch in batches)
    assert sorted(map(len, lengths)) == [4, 8, 8]
    assert np.diff(np.concatenate(lengths)).min() >= 0


def test_streamed_features_equal_resident_features(batch, features, demo_images, monkeypatch):
    expected = features.gather_features(batch.inputs.features)
    np.testing.assert_array_equal(expected[1, :2], demo_images["coffee"].features[[3, 2]])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    monkeypatch.setattr("compro_cli.training.device_features.to_device", lambda array, _: torch.from_numpy(array))
    assert DeviceFeatures(features.matrix, torch.device("cuda")).gather_features(batch.inputs.features).equal(expected)


@pytest.mark.slow
def test_worker_modules_do_not_import_torch():
    script = "import sys, compro_cli.training.collator, compro_cli.training.rewards; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
