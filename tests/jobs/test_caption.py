"""`compro caption`, as users run it."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from compro_cli.devices import has_nvidia_driver
from compro_cli.extraction.config import EXTRACTOR
from compro_cli.features.store import write_features
from compro_cli.jobs.demo import DEMO_CONTROLS_PATH, DEMO_FEATURES_PATH
from compro_cli.signals.results import OUTPUT_COLUMNS
from tests.cli import parse_json_lines, run_cli, run_cli_process, start_cli


@pytest.fixture
def command(one_layer_bundle):
    return ["caption", "--model", one_layer_bundle]


@pytest.fixture
def caption_rows(command):
    def run_caption(rows, *options, features_path=DEMO_FEATURES_PATH, status=0):
        return parse_json_lines(run_cli(*command, features_path, "-", *options, rows=rows, status=status).stdout)

    return run_caption


def test_caption_appends_output_columns_and_metadata(command, tmp_path):
    controls = pyarrow.json.read_json(DEMO_CONTROLS_PATH)
    pq.write_table(controls, tmp_path / "controls.parquet")
    result = run_cli(*command, DEMO_FEATURES_PATH, tmp_path / "controls.parquet", "-o", tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet")
    assert result.stdout == ""
    assert table.column_names == controls.column_names + OUTPUT_COLUMNS.names
    assert table.select(controls.column_names).to_pylist() == controls.to_pylist()
    assert table["row"].to_pylist() == list(range(len(controls)))
    assert table["error"].null_count == len(table)
    assert set(table["length_ok"].to_pylist()) == {True, None}
    metadata = json.loads(table.schema.metadata[b"compro"])
    assert metadata.items() >= {"beams": 5, "length_rule": "window", "decay": 1}.items()


def test_demo_preserves_edited_controls(tmp_path):
    (tmp_path / "controls.parquet").write_text("edited")
    assert "--overwrite" in run_cli("demo", "-o", tmp_path, status=1).stderr
    assert (tmp_path / "controls.parquet").read_text() == "edited"


def test_caption_is_independent_of_labels_and_references(caption_rows):
    row = {"image_id": "astronaut", "regions": [1, 0]}
    plain, labelled = caption_rows([row, row | {"labels": ["zebra", "piano"], "reference": "A zebra plays the piano"}])
    assert plain["caption"] == labelled["caption"]
    assert plain["logprob"] == pytest.approx(labelled["logprob"], abs=1e-5)
    assert plain["region_iou"] != labelled["region_iou"]


def test_caption_applies_row_defaults_and_selected_signals(caption_rows):
    rows = [{"image_id": "cat", "tense": "v"}, {"image_id": "cat", "length_level": 3}]
    short, long = caption_rows(rows, "--max-words", "5", "--mention", "cat", "--signals", "length,regions")
    assert short["n_words"] <= 5 < 12 <= long["n_words"]
    assert (short["tense_ok"], short["region_order"]) == (None, [0])


def test_caption_without_controls_writes_one_row_per_image(command, demo_images):
    rows = parse_json_lines(run_cli(*command, DEMO_FEATURES_PATH, "--quiet").stdout)
    assert [row["image_id"] for row in rows] == list(demo_images)
    assert all(1 <= row["n_words"] <= 30 for row in rows)


def test_invalid_rows_do_not_affect_other_rows(caption_rows, demo_images, tmp_path):
    cat = demo_images["cat"]
    invalid_images = [
        replace(cat, image_id=image_id, features=np.full_like(cat.features, value))
        for image_id, value in (("nan", np.nan), ("huge", 3e38))
    ]
    features_path = tmp_path / "features.h5"
    write_features(features_path, [cat, *invalid_images], EXTRACTOR)
    rows = [
        {"image_id": "nan"},
        {"image_id": "cat"},
        {"image_id": "dog"},
        {"image_id": "cat", "tense": 3},
        {},
        {"image_id": "huge"},
    ]
    results = caption_rows(rows, features_path=features_path, status=3)
    (expected,) = caption_rows(rows[1:2])
    assert [row["error"] is None for row in results] == [False, True, False, False, False, False]
    assert [row["caption"] for row in results] == [None, expected["caption"], None, None, None, None]
    assert len(caption_rows(rows, "--max-errors", "5", features_path=features_path)) == 6


def test_error_in_late_chunk_matches_parquet_schema(command, tmp_path):
    rows = [{"image_id": "cat", "max_words": 2}] * 9 + [{"image_id": "dog", "max_word": 2}]
    output_path = tmp_path / "out.parquet"
    result = run_cli(*command, DEMO_FEATURES_PATH, "-", "-o", output_path, "--batch-size", 1, rows=rows, status=3)
    assert pq.read_table(output_path)["error"].is_valid().to_pylist() == [False] * 9 + [True]
    assert "did you mean max_words?" in result.stderr


def test_caption_is_independent_of_feature_dtype(caption_rows, demo_images, tmp_path):
    cat = demo_images["cat"]
    dtypes = ("float32", "float16", "float64")
    features = cat.features.astype(np.float16)
    images = [
        replace(cat, image_id=dtype, features=features.astype(dtype), boxes=cat.boxes.round().astype(dtype))
        for dtype in dtypes
    ]
    write_features(tmp_path / "features.h5", images, EXTRACTOR)
    rows = [{"image_id": dtype, "boxes": [0, 0, 386, 300]} for dtype in dtypes]
    results = caption_rows(rows, features_path=tmp_path / "features.h5")
    assert len({row["caption"] for row in results}) == 1
    assert all(row["region_match"] > 0.95 for row in results)


def test_empty_table_gives_full_schema(command, tmp_path):
    pq.write_table(pa.table({"image_id": pa.array([], pa.int64())}), tmp_path / "controls.parquet")
    run_cli(*command, DEMO_FEATURES_PATH, tmp_path / "controls.parquet", "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").shape == (0, 1 + len(OUTPUT_COLUMNS))


def test_invalid_file_gives_one_error_line(tmp_path):
    invalid_path = tmp_path / "invalid.parquet"
    invalid_path.write_text("not a table")
    for arguments in (
        [invalid_path],
        [DEMO_FEATURES_PATH, invalid_path],
        [tmp_path / "missing.h5"],
        [DEMO_FEATURES_PATH, "--model", tmp_path],
    ):
        (line,) = run_cli("caption", *arguments, "-o", tmp_path / "out.parquet", status=1).stderr.splitlines()
        assert line.startswith("error: ")
    assert list(tmp_path.iterdir()) == [invalid_path]


def test_caption_replaces_output_only_with_overwrite(command, tmp_path):
    path = tmp_path / "controls.jsonl"
    path.write_text('{"image_id": "cat"}\n')
    assert "is an input" in run_cli(*command, DEMO_FEATURES_PATH, path, "-o", path, "--overwrite", status=1).stderr
    assert "--overwrite" in run_cli(*command, DEMO_FEATURES_PATH, "-o", path, status=1).stderr
    assert path.read_text() == '{"image_id": "cat"}\n'
    run_cli(*command, DEMO_FEATURES_PATH, "-o", path, "--overwrite")
    assert "caption" in path.read_text()


@pytest.mark.parametrize(
    "options", ["--tense future", "--min-words 9 --max-words 8", "--signals color", "--device gpu", "--beams 0"]
)
def test_invalid_option_is_usage_error(options):
    assert run_cli("caption", DEMO_FEATURES_PATH, *options.split(), status=2).stdout == ""


@pytest.mark.skipif(has_nvidia_driver(), reason="needs a machine without a GPU")
def test_cuda_device_does_not_fall_back(command):
    assert "CUDA is not usable" in run_cli(*command, DEMO_FEATURES_PATH, "--device", "cuda", status=1).stderr


@pytest.mark.slow
def test_caption_streams_rows_and_exits_quietly_on_closed_pipe(command):
    with start_cli(*command, DEMO_FEATURES_PATH, "-", "--quiet") as process:
        process.stdin.write('{"image_id": "cat"}\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["caption"]
        process.stdout.close()
        process.stdin.write('{"image_id": "cat"}\n')
        process.stdin.close()
        assert process.stderr.read() == ""
    assert process.returncode == 141


@pytest.mark.slow
def test_caption_reads_and_writes_parquet_through_pipes(command):
    controls = pa.BufferOutputStream()
    pq.write_table(pa.table({"image_id": ["cat"]}), controls)
    formats = ["--input-format", "parquet", "--format", "parquet"]
    with start_cli(*command, DEMO_FEATURES_PATH, "-", *formats, text=False) as process:
        stdout, _ = process.communicate(bytes(controls.getvalue()))
    assert pq.read_table(pa.BufferReader(stdout))["error"].to_pylist() == [None]


@pytest.mark.slow
def test_caption_imports_neither_torch_nor_transformers(command):
    rows = [{"image_id": "cat", "mention": "cat", "tense": "v", "max_words": 8}]
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "HF_HUB_OFFLINE": "1"}
    result = run_cli_process(*command, DEMO_FEATURES_PATH, "-", rows=rows, env=environment)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "onnxruntime" in packages
    assert not packages & {"torch", "transformers", "huggingface_hub"}
