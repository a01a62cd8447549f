"""The Python API. It runs the same code as `compro caption`, `compro extract` and `compro score`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import pyarrow as pa
from numpy.typing import ArrayLike
from PIL import Image

from compro_cli.api_arguments import (
    convert_images,
    convert_names,
    convert_path,
    convert_table,
    convert_to_json_value,
    create_type_error,
    open_caption_input,
)
from compro_cli.bundle_cache import load_bundle
from compro_cli.captioning.config import PipelineConfig
from compro_cli.captioning.executor import LocalExecutor
from compro_cli.captioning.pipeline import CaptionPipeline
from compro_cli.captioning.validation import parse_row_defaults
from compro_cli.devices import parse_device
from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig, LengthRule, Search
from compro_cli.errors import ComproError, OptionError
from compro_cli.evaluation.corpus import ReferencePooling
from compro_cli.features.store import FeatureSource
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.jobs.extract import ExtractJob, run_extract_job
from compro_cli.jobs.score import ScoreJob, run_score_job
from compro_cli.options import parse_choice, validate_integer
from compro_cli.signals.region_options import BoxFormat, MissingMention, RegionOptions
from compro_cli.tables.readers import ArrowTable, Table
from compro_cli.tables.writers import ArrowWriter

__all__ = ["ComproError", "FeatureSource", "LengthRule", "Model", "Search", "extract_features", "score_captions"]


class ArrowStream(Protocol):
    """An Arrow table, a pandas or polars DataFrame, or any other object with the Arrow C stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


StrPath: TypeAlias = str | PathLike[str]
TableLike: TypeAlias = StrPath | ArrowStream | Sequence[Mapping[str, Any]]
ImageLike: TypeAlias = StrPath | Image.Image
Images: TypeAlias = ImageLike | Iterable[ImageLike] | Mapping[Any, ImageLike]
RegionArrays: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
Features: TypeAlias = FeatureSource | ArrayLike | Iterable[RegionArrays] | Mapping[Any, RegionArrays]


class Model:
    """A captioning model, loaded on a device.

    Args:
        model: A starter's size (base, medium or large), a checkpoint directory or a bundle directory.
        device: auto, cpu, cuda or cuda:N. Only auto falls back to the CPU.
        precision: None selects fp16 on CUDA and fp32 on the CPU.
        batch_size: The rows per batch. None fits it to the device's memory.

    Raises:
        ComproError: If an argument is invalid, or the model cannot be loaded.
    """

    def __init__(
        self,
        model: StrPath = "base",
        *,
        device: str = "auto",
        precision: Literal["fp32", "fp16", "int8"] | None = None,
        batch_size: int | None = None,
    ) -> None:
        engine_config = EngineConfig.from_options(device, precision, batch_size)
        self._device = device
        self._bundle = load_bundle(model if isinstance(model, str) else str(convert_path("model", model)))
        self._engine = load_engine(self._bundle, engine_config)

    def caption(
        self,
        features: Images | Features,
        controls: TableLike | None = None,
        *,
        search: Search | None = None,
        signals: Sequence[str] | None = None,
        workers: int = 0,
        missing_mention: Literal["error", "skip", "force"] = "error",
        box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
        min_box_iou: float = RegionOptions().min_box_iou,
        id_column: str | None = None,
        image_similarity: bool = False,
        rerank: bool = False,
        only_compliant: bool = False,
        mention: str | Sequence[str] | None = None,
        length_level: int | None = None,
        min_words: int | None = None,
        max_words: int | None = None,
        tense: str | None = None,
        max_chars: int | None = None,
        prefix: str | None = None,
        banned_words: str | Sequence[str] | None = None,
    ) -> pa.Table:
        """Caption each row of `controls`.

        The arguments from `mention` on are the controls of the rows that give none.

        Args:
            features: A path to region features or to images, a PIL image, or a list or a dict of images or of
                features. An image's features are an array of shape (region_count, feature_dim), or a dict with that
                as `features`, and optionally `boxes`, `size` and `labels`. The ids are a dict's keys, or a list's
                indices. In a list of paths, they are those of `compro caption`.
            controls: An Arrow table, a DataFrame, a list of dicts or a path. None gives one row per image.
            search: The options of beam search.
            signals: The signals to use. None selects all of the model's.
            workers: The number of processes that parse, search and score rows, which a GPU needs to stay busy.
                They are spawned, so a script that uses them needs an `if __name__ == "__main__"` guard.
            missing_mention: Whether a name that is not in its image is a row error, is skipped, or is forced in.
            box_format: The meaning of a box's four numbers.
            min_box_iou: The lowest IoU at which a box matches a stored region.
            id_column: The column of `controls` that has the image ids. None selects image_id, or else file_name.
            image_similarity: Whether to add a column with SigLIP's cosine between each caption and its image.
            rerank: Whether that similarity chooses among finished beams.
            only_compliant: Whether to omit the rows that have an error or miss a control.

        Returns:
            The table that `compro caption` writes. An invalid row has an `error` and no caption.

        Raises:
            ComproError: If an argument is invalid, or the job cannot run.
        """
        if not isinstance(search, Search | None):
            raise create_type_error("search", search, "a Search, such as Search(beams=3)")
        if id_column is not None and (controls is None or not isinstance(id_column, str)):
            raise OptionError(f"id_column is {id_column!r}; expected the name of a column of controls")
        create_executor = partial(LocalExecutor, load_engine=lambda: self._engine, worker_count=workers)
        table = None if controls is None else convert_table("controls", controls)
        signal_names = convert_names("signals", signals)
        default_cells = {
            "mention": convert_names("mention", mention) or None,
            "length_level": length_level,
            "min_words": min_words,
            "max_words": max_words,
            "tense": tense,
            "max_chars": max_chars,
            "prefix": prefix,
            "banned_words": convert_names("banned_words", banned_words) or None,
        }
        row_defaults = parse_row_defaults(**convert_to_json_value(default_cells))
        region_options = RegionOptions(
            parse_choice("missing_mention", missing_mention, MissingMention),
            parse_choice("box_format", box_format, BoxFormat),
            min_box_iou,
        )
        with open_caption_input("features", features) as (source, image_ids):
            config = PipelineConfig(
                features=source,
                model=str(self._bundle.directory),
                search_params=search or Search(),
                signals=None if signal_names is None else tuple(signal_names),
                row_defaults=row_defaults,
                region_options=region_options,
                extraction_device=self._device,
                id_column=id_column,
                image_similarity=image_similarity,
                rerank=rerank,
                only_compliant=only_compliant,
            )
            if table is None and image_ids:
                table = pa.table({"image_id": image_ids})
            with CaptionPipeline(config, create_executor, table) as pipeline:
                writer = ArrowWriter(pipeline.table.schema, pipeline.output_schema, pipeline.build_metadata())
                for chunk, results in pipeline.generate_results():
                    pipeline.write_results(writer, chunk, results)
        return writer.take_table()


def extract_features(
    images: Images,
    output: StrPath,
    *,
    boxes: TableLike | None = None,
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
    id_column: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> FeatureSource:
    """Write the region features of `images` to the HDF5 file `output`. The same call resumes an interrupted one.

    Args:
        images: A path, a PIL image, or a list or a dict of either, with ids as in `Model.caption`.
        boxes: A control table, whose boxes and names also get regions.
        box_format: The meaning of a box's four numbers.
        id_column: The column of `boxes` that has the image ids. None selects image_id, or else file_name.
        device: auto, cpu, cuda or cuda:N.
        overwrite: Whether to replace `output` if it exists.

    Returns:
        The features, for `Model.caption`. Its `image_errors` has the reason for each image that was skipped.

    Raises:
        ComproError: If an argument is invalid, or the job cannot run.
    """
    parse_device(device)
    job = ExtractJob(
        images=convert_images("images", images),
        output_path=convert_path("output", output),
        box_tables=() if boxes is None else (convert_table("boxes", boxes),),
        box_format=parse_choice("box_format", box_format, BoxFormat),
        device=device,
        overwrite=overwrite,
        id_column=id_column,
    )
    stats = run_extract_job(job)
    return FeatureSource(job.output_path, image_errors=stats.image_errors, file_names=job.images.derive_file_names())


def score_captions(
    captions: TableLike,
    references: TableLike | None = None,
    *,
    pool: Literal["none", "control", "image"] = "none",
    meteor: bool = False,
    spice: bool = False,
    word_vectors: StrPath | None = None,
    levels: Literal["flickr", "coco"] | None = None,
    max_errors: int = 0,
) -> dict[str, Any]:
    """Measure the control compliance of `captions`, and their accuracy if there are references.

    Args:
        captions: A table with a `caption` column, such as the result of `Model.caption`.
        references: The path of COCO's captions, a Karpathy file or a directory of sidecars, or a table. None uses the
            `reference` column of `captions`.
        pool: Whether rows with the same image and region sets, or with the same image, share their references.
        meteor: Whether to compute METEOR, which requires Java.
        spice: Whether to compute SPICE, which requires Java and CoreNLP.
        word_vectors: A GloVe file for NW and IoU. None selects the packaged vectors.
        levels: The dataset whose word count ranges `length_level` refers to. None selects those of the table.
        max_errors: The number of invalid rows that may be skipped. Each is logged.

    Returns:
        The scores that `compro score --json` prints. A score that applies to no row is None.

    Raises:
        ComproError: If an argument is invalid, or more than `max_errors` rows are.
    """
    validate_integer("max_errors", max_errors, 0)
    if levels is not None and levels not in list(LENGTH_LEVELS):
        raise OptionError(f"levels is {levels!r}; expected one of {', '.join(LENGTH_LEVELS)}")
    job = ScoreJob(
        tables=(_open_scored_table("captions", captions, ["caption"]),),
        references=None
        if references is None
        else _open_scored_table("references", references, ["image_id", "file_name"]),
        pool=parse_choice("pool", pool, ReferencePooling),
        java_metrics=tuple(name for name, is_enabled in (("meteor", meteor), ("spice", spice)) if is_enabled),
        word_vectors=None if word_vectors is None else convert_path("word_vectors", word_vectors),
        length_ranges=LENGTH_LEVELS[levels].ranges if levels else None,
    )
    scores, stats = run_score_job(job)
    if stats.error_count > max_errors:
        raise ComproError(f"captions has {stats.error_count} invalid rows, but max_errors is {max_errors}; see the log")
    return scores


def _open_scored_table(name: str, value: TableLike, key_columns: Sequence[str]) -> Path | Table:
    table = convert_table(name, value)
    return table if isinstance(table, Path) else ArrowTable(table, key_columns, name)
