"""The result of one row, and the output columns that store it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from compro_cli.signals.compliance import SCORE_COLUMNS
from compro_cli.signals.grounding import Span

# These follow OUTPUT_COLUMNS, in this order.
IMAGE_SIMILARITY_COLUMN = "image_similarity"  # With --image-similarity.
FILE_NAME_COLUMN = "file_name"  # If the input is image files.
OUTPUT_COLUMNS = pa.schema(
    {
        "row": pa.int64(),
        "rank": pa.int32(),
        "caption": pa.string(),
        "logprob": pa.float64(),
        "n_words": pa.int32(),
        "n_chars": pa.int32(),
        "finish_reason": pa.string(),
        **SCORE_COLUMNS,
        "grounding": pa.list_(pa.struct({"set": pa.int32(), "start": pa.int32(), "end": pa.int32()})),
        "error": pa.string(),
    }
)

# {row index: the row's results, encoded}. Workers, the journal and Ray all pass results in this form.
Payloads = dict[int, bytes]


@dataclass(frozen=True, slots=True)
class CaptionResult:
    """Either a caption with its scores, or an `error`."""

    caption: str | None = None
    avg_logprob: float | None = None
    word_count: int | None = None
    finish_reason: Literal["cap", "stop"] | None = None
    scores: dict[str, Any] = field(default_factory=dict)  # {score column: value}
    grounding: list[Span] | None = None
    error: str | None = None
    rank: int | None = None  # Among the captions of this row, best first.
    image_similarity: float | None = None  # The cosine between the caption and the whole image, in SigLIP's space.

    def to_row(self, row_index: int) -> dict[str, Any]:
        """Return the result's cells in OUTPUT_COLUMNS and IMAGE_SIMILARITY_COLUMN."""
        grounding = None
        if self.grounding is not None:
            grounding = [{"set": index, "start": start, "end": end} for index, start, end in self.grounding]
        return {
            "row": row_index,
            "rank": self.rank,
            "caption": self.caption,
            "logprob": self.avg_logprob,
            "n_words": self.word_count,
            "n_chars": None if self.caption is None else len(self.caption),
            "finish_reason": self.finish_reason,
            **self.scores,
            "grounding": grounding,
            "error": self.error,
            IMAGE_SIMILARITY_COLUMN: self.image_similarity,
        }


def encode_results(row_index: int, results: list[CaptionResult]) -> bytes:
    return json.dumps([result.to_row(row_index) for result in results]).encode()


def decode_payloads(payloads: Iterable[bytes]) -> list[list[dict[str, Any]]]:
    """Return the cells of the results in each of `payloads`."""
    return json.loads(b"[%b]" % b",".join(payloads))
