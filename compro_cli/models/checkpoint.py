"""A checkpoint: a manifest, the prompt network's weights, and the tokens that the model may generate."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from compro_cli.errors import ComproError
from compro_cli.features.statistics import FeatureStatistics
from compro_cli.formats.manifests import CheckpointManifest
from compro_cli.formats.weight_keys import VOCABULARY_KEY, map_from_stored_keys, map_to_stored_keys
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.storage.staging import write_atomically


@dataclass(frozen=True, slots=True)
class Checkpoint:
    manifest: CheckpointManifest
    network: PromptNetwork
    vocabulary: torch.Tensor  # Sorted GPT-2 token ids, so EOS is last.

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the checkpoint in `directory` onto the CPU, with its network in evaluation mode."""
        manifest = CheckpointManifest.load(directory)
        network = PromptNetwork(manifest.config)
        weights_path = directory / CheckpointManifest.WEIGHTS_FILE
        try:
            stored_tensors = load_file(weights_path)
            vocabulary = stored_tensors.pop(VOCABULARY_KEY).long()
            network.load_state_dict(map_from_stored_keys(stored_tensors))
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise ComproError(
                f"{weights_path} is damaged, or belongs to another checkpoint; "
                f"expected the weights of the model that {CheckpointManifest.FILE} describes"
            ) from error
        return cls(manifest, network.eval(), vocabulary)

    @property
    def statistics(self) -> FeatureStatistics:
        """The per-channel mean and standard deviation of the training features."""
        return FeatureStatistics(self.network.feature_mean.numpy(), self.network.feature_std.numpy())

    def save(self, directory: Path, dtype: torch.dtype) -> None:
        """Write the checkpoint to `directory`, with its parameters cast to `dtype`. Buffers keep their dtype."""
        parameters = {name: parameter.detach().to(dtype) for name, parameter in self.network.named_parameters()}
        stored_tensors = map_to_stored_keys(dict(self.network.named_buffers()) | parameters)
        stored_tensors[VOCABULARY_KEY] = self.vocabulary.int()
        write_atomically(directory / CheckpointManifest.WEIGHTS_FILE, save(stored_tensors))
        self.manifest.save(directory)
