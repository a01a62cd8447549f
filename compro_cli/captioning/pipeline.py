"""The caption pipeline, which the command, the Python API and each Ray actor use."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from compro_cli.bundle_cache import load_bundle
from compro_cli.captioning.config import PipelineConfig
from compro_cli.captioning.executor import Executor, Workload
from compro_cli.captioning.processor import ProcessorConfig, RequestProcessor
from compro_cli.captioning.tasks import ChunkTask, TaskSource
from compro_cli.captioning.validation import select_adapter, select_signals, warn_about_unused_columns
from compro_cli.errors import RowError
from compro_cli.extraction.image_sets import ImageSet
from compro_cli.extraction.similarity import validate_similarity_extractor
from compro_cli.features.statistics import SIGNATURE_IMAGE_COUNT, sample_images
from compro_cli.features.store import FeatureSource, FeatureStore
from compro_cli.progress import create_progress_bar, log
from compro_cli.signals.compliance import COMPLIANT_COLUMN
from compro_cli.signals.results import FILE_NAME_COLUMN, IMAGE_SIMILARITY_COLUMN, OUTPUT_COLUMNS, decode_payloads
from compro_cli.storage.files import hash_file_contents
from compro_cli.storage.journal import Journal
from compro_cli.tables.cells import parse_image_id
from compro_cli.tables.chunk import Chunk
from compro_cli.tables.id_columns import open_control_table
from compro_cli.tables.image_ids import Shard
from compro_cli.tables.readers import ArrowTable, Table
from compro_cli.tables.text_parsers import unwrap_record
from compro_cli.tables.writers import ResultRows, TableWriter

_MAX_CHUNK_FEATURE_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class TableChunks:
    """The chunks of one shard of a table. Unless the table is a stream, they can be iterated repeatedly."""

    table: Table
    shard: Shard
    chunk_size: int

    def __iter__(self) -> Iterator[Chunk]:
        return self.table.iterate_shard_chunks(self.shard, self.chunk_size)


class CaptionPipeline:
    """Opens and validates a job's inputs, and generates their results. Use it as a context manager."""

    def __init__(
        self,
        config: PipelineConfig,
        create_executor: Callable[[Workload], Executor],
        controls: Path | pa.Table | None = None,
        allow_streaming: bool = False,
    ) -> None:
        """Open the inputs of `config`, and call `create_executor` once they are known to be valid.

        `controls` replaces `config.controls_path`. With `allow_streaming`, standard input is read as it arrives, so
        the caller may not ask for the table's schema.
        """
        with ExitStack() as resources:
            self.config = config
            table = None
            table_source = config.controls_path or controls
            if table_source is not None:
                # Extraction reads the table's boxes and names first, and a stream can be read only once.
                is_stream = allow_streaming and not isinstance(config.features, ImageSet)
                table = resources.enter_context(
                    open_control_table(table_source, config.id_column, config.controls_format, is_stream)
                )
            source = _load_feature_source(config, table)
            self.features = resources.enter_context(FeatureStore(source))
            image_ids = sorted(config.features) if isinstance(config.features, ImageSet) else self.features.image_ids
            self.table = table or ArrowTable(pa.table({"image_id": image_ids}))
            self._writes_file_names = bool(source.file_names) and FILE_NAME_COLUMN not in self.table.schema.names
            self.bundle = load_bundle(config.model)
            sample = sample_images(self.features, self.features.image_ids, SIGNATURE_IMAGE_COUNT)
            processor_config = ProcessorConfig(
                features=source,
                model_config=self.bundle.config,
                adapter=select_adapter(self.features, sample, self.bundle),
                signals=select_signals(config.signals, config.row_defaults, self.bundle.config),
                row_defaults=config.row_defaults,
                region_options=config.region_options,
                word_vectors_path=config.word_vectors_path,
                search_params=config.search_params,
                can_force_text=self.bundle.has_full_tokenizer,
                image_similarity=config.image_similarity,
                rerank=config.rerank,
            )
            if processor_config.needs_similarity:
                validate_similarity_extractor(self.features.extractor)
            self._count_rows = cache(partial(self.table.count_shard_rows, config.shard))
            self._processor = RequestProcessor(processor_config, self.features)
            workload = Workload(self.bundle, self._processor, self._count_rows)
            self.executor = resources.enter_context(closing(create_executor(workload)))
            max_chunk_size = _MAX_CHUNK_FEATURE_BYTES // max(image.features.nbytes for image in sample)
            self.chunks = TableChunks(self.table, config.shard, min(self.executor.chunk_size, max_chunk_size))
            self._resources = resources.pop_all()
        signals = ", ".join(processor_config.signals) or "none"
        log.info("captioning on %s in %s; signals: %s", self.executor.device, self.executor.precision, signals)
        if not self.bundle.manifest.checkpoint.trained:
            log.warning("this model is untrained, so its captions are meaningless")
        if not self.bundle.has_full_tokenizer:
            log.warning(
                "this bundle has format 1, so it cannot guarantee `mention` names; export it again to enforce them"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._resources.close()

    def complete_tasks(
        self, chunks: Iterable[Chunk], row_count: int | None, journal: Journal | None = None
    ) -> Generator[ChunkTask]:
        """Caption each of `chunks`, and yield it with its results, in order.

        `row_count` is their total number of rows, or None for a stream. Rows in `journal` are not generated again,
        and new results are added to it.
        """
        checked_columns: set[str] = set()
        with (
            create_progress_bar("captioning", "rows", row_count, len(journal or ())) as progress_bar,
            closing(self.executor.run_tasks(TaskSource(chunks, journal, progress_bar))) as completed_tasks,
        ):
            for task in completed_tasks:
                warn_about_unused_columns(set(task.chunk.column_names) - checked_columns, self.bundle.config)
                checked_columns.update(task.chunk.column_names)
                yield task

    def generate_results(self, journal: Journal | None = None) -> Generator[tuple[Chunk, ResultRows]]:
        """Yield each chunk of the table with its results. A row that has several captions is repeated in its chunk."""
        with closing(self.complete_tasks(self.chunks, self._count_rows(), journal)) as completed_tasks:
            for task in completed_tasks:
                row_results = decode_payloads(map(task.payloads.__getitem__, task.chunk.row_indices))
                offsets = [offset for offset, results in enumerate(row_results) for _ in results]
                yield task.chunk.select_rows(offsets), list(chain.from_iterable(row_results))

    @property
    def output_schema(self) -> pa.Schema:
        """The columns that follow the input's in the output."""
        schema = OUTPUT_COLUMNS
        if self.config.image_similarity:
            schema = schema.append(pa.field(IMAGE_SIMILARITY_COLUMN, pa.float64()))
        if self._writes_file_names:
            schema = schema.append(pa.field(FILE_NAME_COLUMN, pa.string()))
        return schema

    def write_results(self, writer: TableWriter, chunk: Chunk, rows: ResultRows) -> int:
        """Write those of `rows`, the results of `chunk`, that the output keeps. Return their count."""
        if self.config.only_compliant:
            offsets = [offset for offset, row in enumerate(rows) if row.get(COMPLIANT_COLUMN)]
            chunk = chunk.select_rows(offsets)
            rows = [rows[offset] for offset in offsets]
        if self._writes_file_names:
            for row, record in zip(rows, chunk.select_cells({"image_id"}), strict=True):
                with suppress(RowError):  # The row then has an error already.
                    row[FILE_NAME_COLUMN] = self.features.get_file_name(parse_image_id(unwrap_record(record)))
        if rows:
            writer.write_chunk(chunk, rows)
        return len(rows)

    def list_input_paths(self) -> list[Path]:
        paths = [*self.features.file_paths, *self.table.file_paths, *self.bundle.directory.iterdir()]
        return [*paths, *self.config.list_input_paths()]

    def build_metadata(self) -> dict[str, Any]:
        """Return the settings that a Parquet output records. The keys are part of its format."""
        config = self.config
        length_levels = self.bundle.config.length_levels
        return {
            "version": version("compro"),
            "model_hash": self.bundle.manifest.checkpoint_hash,
            "trained": self.bundle.manifest.checkpoint.trained,
            "adapted": self._processor.config.adapter is not None,
            "precision": self.executor.precision,
            "beams": config.search_params.beams,
            "length_rule": config.search_params.length_rule,
            "decay": config.search_params.decay or self.bundle.config.default_decay,
            "no_repeat": config.search_params.no_repeat,
            "num_captions": config.search_params.num_captions,
            "enforce": config.search_params.enforce,
            "levels": length_levels.ranges,
            "signals": self._processor.config.signals,
            "defaults": config.row_defaults,
            "missing_mention": config.region_options.missing_mention,
            "box_format": config.region_options.box_format,
            "min_box_iou": config.region_options.min_box_iou,
            "id_column": config.id_column,
            "image_similarity": config.image_similarity,
            "rerank": config.rerank,
            "only_compliant": config.only_compliant,
            "word_vectors": config.word_vectors_path.name if config.word_vectors_path else "packaged",
            "shard": str(config.shard),
            "device": str(self.executor.device),
        }

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return everything that the results depend on, which must not change before an interrupted job resumes."""
        settings = self.build_metadata()
        del settings["device"]  # A job may resume on another device, in the same precision.
        del settings["only_compliant"]  # The journal has every row.
        return settings | {
            "features": self.features.compute_fingerprint(),
            "controls": self.table.compute_fingerprint(),
            "word_vectors_file": hash_file_contents(filter(None, [self.config.word_vectors_path])),
        }


def _load_feature_source(config: PipelineConfig, table: Table | None) -> FeatureSource:
    """Return the features of `config`, or the cached features of its images."""
    if isinstance(config.features, FeatureSource):
        return config.features
    from compro_cli.extraction.cache import extract_cached_features  # Slow to import.

    return extract_cached_features(
        config.features, table, config.shard, config.extraction_device, config.region_options, config.row_defaults
    )
