"""Tests of the report job. Those that inspect the page render it in headless Chromium."""

import json
import re
import shutil
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from compro_cli.assets import DEMO
from compro_cli.features.store import FeatureSource
from compro_cli.jobs.report import ReportJob, run_report_job
from tests.cli import format_json_lines, run_cli

FEATURES_PATH = DEMO / "feats.h5"
MARKUP = "</script><img src=x onerror=\"document.title='run'\">"


@pytest.fixture(scope="module")
def open_report():
    """A function that opens an HTML file, and asserts that it raises no error and makes no HTTP request."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        executable_path = shutil.which("chromium") or shutil.which(playwright.chromium.executable_path)
        if not executable_path:
            pytest.skip("requires Chromium: run `playwright install chromium`")
        browser = playwright.chromium.launch(executable_path=executable_path)

        def open_page(path):
            page_errors = []
            request_urls = []
            page = browser.new_page()
            page.on("pageerror", lambda error: page_errors.append(error))
            page.on("request", lambda request: request_urls.append(request.url))
            page.goto(path.as_uri())
            assert page_errors == []
            assert [url for url in request_urls if url.startswith("http")] == []
            return page

        yield open_page


def write_report(rows, image_directory, output_directory):
    table_path = output_directory / "rows.jsonl"
    table_path.write_text(format_json_lines(rows))
    job = ReportJob(table_path, image_directory, output_directory / "report.html", FeatureSource(FEATURES_PATH))
    return run_report_job(job)


def get_computed_styles(locator, property_name):
    script = "(elements, name) => elements.map((element) => getComputedStyle(element)[name])"
    return locator.evaluate_all(script, property_name)


def read_page_rows(output_directory):
    page_text = (output_directory / "report.html").read_text()
    return json.loads(re.search(r'<script id="rows" type="application/json">(.*?)</script>', page_text)[1])


@pytest.mark.slow
def test_report_draws_box_and_phrase_in_same_color(open_report, demo_image_directory, tmp_path):
    row = {
        "image_id": "photographer",
        "boxes": [[0, 62, 339, 510], [240, 130, 325, 190]],
        "labels": ["man", "camera"],
        "caption": "A man with a camera",
        "grounding": [{"set": 0, "start": 0, "end": 5}, {"set": 1, "start": 11, "end": 19}],
    }
    write_report([row], demo_image_directory, tmp_path)
    article = open_report(tmp_path / "report.html").locator("article")
    box_colors = get_computed_styles(article.locator(".box"), "borderColor")
    assert box_colors == get_computed_styles(article.locator("mark"), "backgroundColor")
    assert len(set(box_colors)) == 2
    assert article.locator("img").evaluate("image => image.naturalWidth") == 480

    frame = article.locator(".image-frame").bounding_box()
    box = article.locator(".box").last.bounding_box()
    displayed_xywh = [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
    scale = 512 / frame["width"]  # The original image is 512 pixels wide.
    assert [scale * value for value in displayed_xywh] == pytest.approx([240, 130, 85, 60], abs=2)


@pytest.mark.slow
def test_report_escapes_markup_in_cells(open_report, demo_image_directory, tmp_path):
    rows = [
        {"image_id": "cat", "caption": MARKUP, "regions": [1], "labels": [MARKUP], "reference": MARKUP},
        {"image_id": MARKUP, "caption": "A cat"},
    ]
    assert write_report(rows, demo_image_directory, tmp_path).error_count == 1
    page = open_report(tmp_path / "report.html")
    assert page.title() == "rows.jsonl"
    assert page.locator("img").count() == 1
    assert page.locator("article").first.inner_text().count(MARKUP) == 4
    assert MARKUP in page.locator("article").last.inner_text()


@pytest.mark.slow
def test_report_paginates_filters_and_searches_large_table(open_report, demo_image_directory, tmp_path):
    # Every hundredth caption exceeds its max_words.
    rows = [
        {"image_id": "cat", "caption": f"Cat number {index}", "max_words": 3 if index % 100 else 2}
        for index in range(10_000)
    ]
    write_report(rows, demo_image_directory, tmp_path)
    page = open_report(tmp_path / "report.html")
    assert "99.0%" in page.inner_text("header")
    assert page.locator("article").count() == 60
    page.select_option("#filter", "failures")
    page.click("#next")
    assert page.inner_text("#range") == "61\u2013100 of 100"
    page.fill("#search", "NUMBER 9900")
    assert page.locator("article p").all_inner_texts() == ["Cat number 9900"]


@pytest.mark.slow
def test_report_does_not_count_grounding_span_as_name(open_report, demo_image_directory, tmp_path):
    row = {"row": 0, "image_id": "cat", "regions": [1], "grounding": [{"set": 0, "start": 0, "end": 8}]}
    rows = [row | {"rank": 0, "caption": "A kitten"}, row | {"rank": 1, "caption": "A rabbit"}]
    write_report(rows, demo_image_directory, tmp_path)
    page = open_report(tmp_path / "report.html")
    assert page.locator("dd").all_inner_texts() == ["2", "0", "50.0%", "50.0%"]
    assert page.locator("mark").all_inner_texts() == ["A kitten"]
    page.select_option("#filter", "regions missed")
    assert page.locator(".failure").all_inner_texts() == ["0 cat: not named", "\u2717 regions: 0 of 1 named"]
    assert "Row 0, rank 1" in page.inner_text("article")


@pytest.mark.parametrize(
    ("cells", "set_indices", "check"),
    [
        ({"mention": ["elephant", "cat"], "region_order": [1]}, [1], ["1 of 1 named", True]),
        ({"mention": ["elephant", "cat"], "region_order": [0, 1]}, [0, 1], ["1 of 2 named", False]),
        ({"mention": ["elephant"], "region_order": None}, [], None),
        ({"mention": ["mat", "cat"], "regions": [0, 1]}, [0, 1], ["2 of 2 named, out of order", False]),
        ({"boxes": [[2, 2, 12, 12]], "labels": ["ear"]}, [0], ["0 of 1 named", False]),
    ],
)
def test_report_accepts_rows_without_recorded_options(demo_image_directory, tmp_path, cells, set_indices, check):
    stats = write_report([{"image_id": "cat", "caption": "A cat on a mat", **cells}], demo_image_directory, tmp_path)
    (row,) = read_page_rows(tmp_path)
    assert stats.error_count == 0
    assert [region_set[0] for region_set in row["regionSets"]] == set_indices
    assert row["checks"].get("regions") == check


def test_report_uses_recorded_region_options_unless_overridden(demo_image_directory, tmp_path):
    cells = {"image_id": ["photographer"], "caption": ["A camera"], "boxes": [[240, 130, 85, 60]]}
    pq.write_table(pa.table(cells, metadata={"compro": '{"box_format": "xywh"}'}), tmp_path / "out.parquet")
    arguments = ["report", tmp_path / "out.parquet", "--features", FEATURES_PATH, "--images", demo_image_directory]
    run_cli(*arguments, "-o", tmp_path / "report.html")
    assert read_page_rows(tmp_path)[0]["regionSets"][0][2] == [[240, 130, 325, 190]]
    assert "x2 > x1" in run_cli(*arguments, "-o", tmp_path / "xyxy.html", "--box-format", "xyxy", status=3).stderr


def test_report_counts_unreadable_image_as_error(tmp_path):
    (tmp_path / "cat.jpg").write_text("not an image")
    stats = write_report([{"image_id": "cat", "caption": "A cat"}], tmp_path, tmp_path)
    assert (stats.success_count, stats.error_count) == (1, 1)
    assert "A cat" in (tmp_path / "report.html").read_text()


def test_report_passes_device_to_feature_extraction(demo_image_directory, tmp_path):
    arguments = ["-", "--images", demo_image_directory, "--device", "cuda:1", "-o", tmp_path / "report.html"]
    with patch("compro_cli.jobs.report.extract_cached_features", return_value=FeatureSource(FEATURES_PATH)) as extract:
        run_cli("report", *arguments, rows=[{"image_id": "cat", "caption": "A cat"}])
    assert extract.call_args.args[3] == "cuda:1"
