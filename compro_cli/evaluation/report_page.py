"""Renders the report as one self-contained HTML file, from the template in `assets/report`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from compro_cli.assets import REPORT
from compro_cli.evaluation.report import ReportRow, summarize_rows
from compro_cli.evaluation.thumbnails import Thumbnail


def write_report_page(path: Path, title: str, rows: list[ReportRow], thumbnails: Iterable[Thumbnail]) -> None:
    """Write the page for `rows` to `path`. `thumbnails` are streamed to the file one at a time."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(REPORT), autoescape=True)
    page_stream = environment.get_template("page.html").stream(
        title=title, summary=summarize_rows(rows), rows=list(map(_serialize_row, rows)), thumbnails=thumbnails
    )
    page_stream.dump(str(path), encoding="utf-8", errors="replace")


def _serialize_row(row: ReportRow) -> dict[str, Any]:
    """Return the JSON object that page.js reads for `row`. Its tuples are arrays, which keeps a large page small."""
    return {
        "rowIndex": row.row_index,
        "rank": row.rank,
        "imageId": row.image_id,
        "thumbnailId": row.thumbnail_id,
        "imageSize": row.image_size,
        "segments": [(segment.text, segment.set_index) for segment in row.segments],
        "regionSets": list(map(tuple, row.region_sets)),
        "checks": {name: (check.description, check.is_compliant) for name, check in row.checks.items()},
        "regionNw": row.region_nw,
        "references": row.references,
        "error": row.error,
    }
