"""The record of how a checkpoint was trained, which its manifest stores as a JSON object."""

from collections.abc import Mapping
from dataclasses import dataclass

from compro_cli.formats.manifests import CheckpointManifest

_PRESET_KEY = "preset"
_INIT_KEY = "init"
_TEACHER_KEY = "teacher"


@dataclass(frozen=True, slots=True)
class TrainingHistory:
    preset: str  # Also the default preset of a later run that has this checkpoint as `--init`.
    hyperparameters: Mapping[str, object]  # A TrainingConfig, by stored key.
    init_manifest: CheckpointManifest | None
    teacher_manifest: CheckpointManifest | None

    @staticmethod
    def read_preset(manifest: CheckpointManifest) -> str:
        return str(manifest.training_history[_PRESET_KEY])

    def to_dict(self) -> dict[str, object]:
        """Return the value of `CheckpointManifest.training_history`, which nests the source checkpoints' histories."""
        history = {_PRESET_KEY: self.preset, **self.hyperparameters}
        if self.init_manifest:
            history[_INIT_KEY] = self.init_manifest.training_history
        if self.teacher_manifest:
            history[_TEACHER_KEY] = self.teacher_manifest.training_history
        return history
