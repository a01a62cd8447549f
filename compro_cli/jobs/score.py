"""The `score` job: computes corpus metrics for tables of captions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compro_cli.errors import ComproError
from compro_cli.evaluation.corpus import Corpus, ReferencePooling
from compro_cli.formats.manifests import LengthRanges
from compro_cli.metrics.aggregate import ACCURACY_METRICS, compute_accuracy_metrics
from compro_cli.metrics.java import require_java
from compro_cli.progress import JobStats, log
from compro_cli.tables.formats import TableFormat
from compro_cli.tables.readers import Table, open_table
from compro_cli.text.vectors import WordVectors

_MIN_CIDER_CAPTION_COUNT = 100


@dataclass(frozen=True, slots=True)
class ScoreJob:
    tables: tuple[Path | Table, ...]
    references: Path | Table | None = None  # None uses the `reference` column of `tables`.
    input_format: TableFormat | None = None  # None infers it from each file name.
    pool: ReferencePooling = ReferencePooling.NONE
    java_metrics: tuple[str, ...] = ()  # Any of "meteor" and "spice".
    word_vectors: Path | None = None  # A GloVe file, or None for the packaged vectors.
    length_ranges: LengthRanges | None = None  # None uses each table's metadata.
    is_tokenized: bool = False


def run_score_job(job: ScoreJob) -> tuple[dict[str, Any], JobStats]:
    """Return the scores of `job` with their "signature", and the row counts.

    A score is None if its metric was not requested or applies to no row.
    """
    for metric_name in job.java_metrics:
        require_java(metric_name.upper())
    vectors = WordVectors.from_glove(job.word_vectors) if job.word_vectors else WordVectors.load_packaged()

    corpus = Corpus(job.pool, job.references)
    for source in job.tables:
        if isinstance(source, Table):
            corpus.add_table(source, "the table", job.length_ranges)
        else:
            with open_table(source, job.input_format, required_column="caption") as table:
                corpus.add_table(table, str(source), job.length_ranges)
    corpus.check_completeness()
    items = corpus.build_items()
    if job.java_metrics and not items:
        raise ComproError(
            f"--{job.java_metrics[0]} requires --references or a reference column, but no row has a reference"
        )
    if 0 < len(items) < _MIN_CIDER_CAPTION_COUNT:
        log.warning(
            "%d captions are too few to estimate the document frequencies of CIDEr-D; expected at least %d",
            len(items),
            _MIN_CIDER_CAPTION_COUNT,
        )

    scores: dict[str, Any] = dict.fromkeys(ACCURACY_METRICS)
    if items:
        scores |= compute_accuracy_metrics(items, vectors, job.java_metrics, job.is_tokenized)
    scores |= corpus.compute_compliance_scores()
    scores["signature"] = corpus.format_signature(job.is_tokenized, job.word_vectors)
    return scores, corpus.stats
