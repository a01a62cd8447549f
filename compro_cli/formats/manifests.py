"""The JSON manifests of checkpoints and bundles.

Each field's alias is its stored key, so renaming a field does not change the format.
"""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from compro_cli.errors import ComproError
from compro_cli.storage.files import hash_file_contents

ADAPTER_FILE = "adapter.safetensors"  # In an adapted checkpoint, and in its bundle.

LengthRanges: TypeAlias = tuple[tuple[int, int], ...]  # (min_words, max_words) of each length level


class ModelSize(StrEnum):
    BASE = "base"
    MEDIUM = "medium"
    LARGE = "large"

    @property
    def repository(self) -> str:
        return "openai-community/gpt2" + ("" if self is ModelSize.BASE else f"-{self}")

    @property
    def revision(self) -> str:
        """The commit of `repository` whose weights the starters were trained against."""
        return {
            ModelSize.BASE: "607a30d783dfa663caf39e06633721c8d4cfcd7e",
            ModelSize.MEDIUM: "6dcaa7a952f72f9298047fd5137cd6e4f05f41da",
            ModelSize.LARGE: "32b71b12589c2f8d625668d2335a01cac3249519",
        }[self]

    @property
    def hidden_size(self) -> int:
        return {ModelSize.BASE: 768, ModelSize.MEDIUM: 1024, ModelSize.LARGE: 1280}[self]


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)


class LengthLevels(FrozenModel):
    ranges: Annotated[LengthRanges, Field(alias="ranges")]
    decay: Annotated[float, Field(alias="decay")]  # The default per-word factor of the EOS probability.


LENGTH_LEVELS = {
    "coco": LengthLevels(ranges=((1, 9), (10, 14), (15, 19), (20, 25)), decay=0.90),
    "flickr": LengthLevels(ranges=((1, 8), (9, 11), (12, 14), (15, 25)), decay=0.85),
}


class ModelConfig(FrozenModel):
    """The architecture of a prompt network. docs/training.md describes each key."""

    size: Annotated[ModelSize, Field(alias="size")]
    signals: Annotated[tuple[str, ...], Field(alias="signals")]
    # True if training dropped signals, so that a row may omit any of them.
    optional_signals: Annotated[bool, Field(alias="optional_signals")]
    length_levels: Annotated[LengthLevels, Field(alias="levels")]
    feature_dim: Annotated[PositiveInt, Field(alias="feature_width")]
    standardize_features: Annotated[bool, Field(alias="standardise")]
    use_geometry: Annotated[bool, Field(alias="geometry")]
    hidden_size: Annotated[PositiveInt, Field(alias="width")]
    region_hidden_size: Annotated[PositiveInt, Field(alias="region_width")]
    layer_count: Annotated[PositiveInt, Field(alias="layers")]
    head_count: Annotated[PositiveInt, Field(alias="heads")]
    content_prompt_length: Annotated[PositiveInt, Field(alias="content_prompt")]
    structure_prompt_length: Annotated[PositiveInt, Field(alias="structure_prompt")]
    lead_prompt_length: Annotated[NonNegativeInt, Field(alias="lead_prompt")]
    attention_mask_type: Annotated[Literal["full", "none", "no-content"], Field(alias="mask")]
    use_segment_embeddings: Annotated[bool, Field(alias="segments")]
    has_gate: Annotated[bool, Field(alias="gate")] = False
    has_sorter: Annotated[bool, Field(alias="sorter")] = False
    # True if a region set's name precedes its content prompt, as GPT-2 tokens.
    use_name_tokens: Annotated[bool, Field(alias="names")] = False
    # The highest word count that has its own min_words and max_words queries. 0 prompts with length levels instead.
    max_length_bound: Annotated[NonNegativeInt, Field(alias="length_bound")] = 0

    @property
    def default_decay(self) -> float:
        """The per-word factor of the EOS probability. A model that is prompted with exact bounds needs no decay."""
        return 1.0 if self.max_length_bound else self.length_levels.decay


class Manifest(FrozenModel):
    FILE: ClassVar[str]
    FORMAT: ClassVar[int]

    format: Annotated[int, Field(alias="format")]

    @classmethod
    def exists_in(cls, directory: Path) -> bool:
        return (directory / cls.FILE).is_file()

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the manifest in `directory`. Raise ComproError if it is missing, invalid or of a newer format."""
        path = directory / cls.FILE
        if not cls.exists_in(directory):
            raise ComproError(f"{directory} is not a {path.stem}: it has no {cls.FILE}")
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > cls.FORMAT:
                raise ComproError(
                    f"{directory} has format {stored['format']}, from a newer compro; this version reads up to "
                    f"format {cls.FORMAT}, so upgrade to open it"
                )
            return cls.model_validate(stored)
        except ValidationError as error:
            raise ComproError(f"{path} is corrupt: {format_validation_error(error)}") from error
        except (ValueError, TypeError, KeyError) as error:
            raise ComproError(f"{path} is corrupt: {error}") from error

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    def save(self, directory: Path) -> None:
        (directory / self.FILE).write_text(self.to_json(), encoding="utf-8")


class CheckpointManifest(Manifest):
    FILE = "checkpoint.json"
    FORMAT = 2
    WEIGHTS_FILE: ClassVar[str] = "weights.safetensors"

    format: Annotated[int, Field(alias="format")] = FORMAT
    trained: Annotated[bool, Field(alias="trained")]
    config: Annotated[ModelConfig, Field(alias="architecture")]
    extractor: Annotated[str | None, Field(alias="extractor")]
    # True if ADAPTER_FILE maps another detector's features to the extractor's.
    adapted: Annotated[bool, Field(alias="adapted")] = False
    # The last run's preset and training config, with those of earlier runs nested under "init" and "teacher".
    training_history: Annotated[dict[str, object], Field(alias="recipe")]
    # One per epoch. The weights are those of the lowest.
    validation_losses: Annotated[list[float], Field(alias="validation_losses")]


class BundleManifest(Manifest):
    FILE = "bundle.json"
    FORMAT = 2

    format: Annotated[int, Field(alias="format")] = FORMAT
    checkpoint: Annotated[CheckpointManifest, Field(alias="checkpoint")]
    checkpoint_hash: Annotated[str, Field(alias="checkpoint_hash")]
    precisions: Annotated[tuple[Precision, ...], Field(alias="precisions")] = tuple(Precision)


def hash_checkpoint(directory: Path) -> str:
    paths = [directory / CheckpointManifest.FILE, directory / CheckpointManifest.WEIGHTS_FILE]
    if (directory / ADAPTER_FILE).exists():
        paths.append(directory / ADAPTER_FILE)
    return hash_file_contents(paths)


def format_validation_error(error: ValidationError) -> str:
    """Return the key and the message of the first failure in `error`."""
    failure = error.errors()[0]
    return f"{'.'.join(map(str, failure['loc']))}: {failure['msg']}"
