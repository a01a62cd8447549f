"""The inputs and options of the caption pipeline."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from compro_cli.engine.params import Search
from compro_cli.extraction.image_sets import ImageSet
from compro_cli.features.store import FeatureSource
from compro_cli.formats.manifests import ModelSize
from compro_cli.signals.region_options import RegionOptions
from compro_cli.tables.cells import Row
from compro_cli.tables.formats import TableFormat
from compro_cli.tables.image_ids import Shard


@dataclass(frozen=True, slots=True)
class PipelineConfig:
    features: FeatureSource | ImageSet  # Images are extracted first, into the cache.
    controls_path: Path | None = None  # None gives one row per image.
    controls_format: TableFormat | None = None  # None infers it from the file name.
    shard: Shard = field(default_factory=Shard)
    model: str = "base"  # A starter's size, a checkpoint directory or a bundle directory.
    search_params: Search = field(default_factory=Search)
    signals: tuple[str, ...] | None = None  # None selects all of the model's signals.
    row_defaults: Row = field(default_factory=dict)
    region_options: RegionOptions = field(default_factory=RegionOptions)
    word_vectors_path: Path | None = None
    extraction_device: str = "auto"
    id_column: str | None = None  # None selects image_id, or else file_name.
    image_similarity: bool = False  # Whether the output has that column.
    rerank: bool = False  # Whether the similarity to the image chooses among a row's finished beams.
    only_compliant: bool = False  # Whether the output omits errors and non-compliant captions.

    def list_input_paths(self) -> list[Path]:
        """Return the paths of the inputs, without the files in a directory of features or controls."""
        paths = self.features.list_input_paths() if isinstance(self.features, ImageSet) else [self.features.path]
        return [*paths, *filter(None, [self.controls_path, self.word_vectors_path])]

    def resolve_paths(self) -> Self:
        """Return a copy with absolute paths, for a process with another working directory."""
        model = self.model if self.model in list(ModelSize) else str(Path(self.model).resolve())
        return replace(_resolve_path_fields(self), features=_resolve_path_fields(self.features), model=model)


def _resolve_path_fields(instance: Any) -> Any:
    values = {field.name: getattr(instance, field.name) for field in fields(instance)}
    return replace(instance, **{name: value.resolve() for name, value in values.items() if isinstance(value, Path)})
