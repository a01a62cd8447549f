import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from compro_cli.api import ComproError, Model, Search, extract_features, score_captions
from compro_cli.jobs.demo import DEMO_CONTROLS_PATH, DEMO_FEATURES_PATH
from tests.cli import run_cli
from tests.stub_extraction import create_image, install_stub_extractor, write_images


@pytest.fixture(scope="module")
def model(one_layer_bundle):
    return Model(one_layer_bundle, device="cpu")


@pytest.fixture
def stub_extractor(monkeypatch, tmp_path, demo_images):
    install_stub_extractor(monkeypatch, tmp_path / "cache", demo_images)


def test_api_output_matches_cli_output(model, one_layer_bundle, tmp_path):
    controls = pyarrow.json.read_json(DEMO_CONTROLS_PATH)
    pq.write_table(controls, tmp_path / "in.parquet")
    options = ["--model", one_layer_bundle, "--beams", 2, "--device", "cpu"]
    run_cli("caption", DEMO_FEATURES_PATH, tmp_path / "in.parquet", "-o", tmp_path / "out.parquet", *options)
    expected = pq.read_table(tmp_path / "out.parquet")
    actual = model.caption(str(DEMO_FEATURES_PATH), controls, search=Search(beams=2))
    assert actual.to_pylist() == expected.to_pylist()
    assert actual.schema.metadata[b"compro"] == expected.schema.metadata[b"compro"]
    assert json.loads(actual.schema.metadata[b"compro"])["beams"] == 2


def test_caption_returns_row_errors_and_raises_job_errors(model):
    table = model.caption(DEMO_FEATURES_PATH, pa.table({"image_id": ["cat", "zebra"], "max_words": [2, 2]}))
    assert table["error"].is_valid().to_pylist() == [False, True]
    with pytest.raises(ComproError, match="has no image_id or file_name column"):
        model.caption(DEMO_FEATURES_PATH, pa.table({"id": ["cat"]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device is 'gpu'; expected auto, cpu, cuda or cuda:N"),
        ({"device": "CUDA"}, "device is 'CUDA'"),
        ({"device": "cuda:x"}, "device is 'cuda:x'"),
        ({"batch_size": -1}, "batch_size is -1; expected an integer of at least 1"),
        ({"precision": "bf16"}, "precision is 'bf16'; expected one of fp32, fp16, int8"),
    ],
)
def test_model_rejects_invalid_options(options, message):
    with pytest.raises(ComproError, match=message):
        Model(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers is -1"),
        ({"signals": ["color"]}, "not trained with color"),
        ({"search": {"beams": 2}}, "search has the type dict"),
        ({"max_words": 0}, "max_words is 0"),
        ({"mention": 3}, "mention has the type int"),
        ({"mention": ["dog", 3]}, "mention is"),
        ({"id_column": "key"}, "id_column is 'key'"),
        ({"controls": {"image_id": "cat"}}, "controls has the type dict"),
        ({"controls": ["cat"]}, r"controls\[0\] has the type str"),
        ({"controls": pd.DataFrame({"image_id": [1, "cat"]})}, "controls cannot be converted"),
        ({"features": 3}, "features has the type int"),
        ({"features": pd.DataFrame({"path": ["a.jpg"]})}, "features has the type DataFrame"),
        ({"features": []}, "features is empty"),
        ({"features": {"a": None}}, r"features\['a'\] has the type NoneType"),
        ({"features": np.zeros((8, 8, 3), np.uint8)}, "Image.fromarray"),
        ({"features": [{"features": np.ones((2, 768)), "boxes": [[0, 0, 1, 1]]}]}, r"features\[0\].*boxes of shape"),
        ({"features": [{"feats": np.ones((2, 768))}]}, "has the keys"),
    ],
)
def test_caption_names_invalid_argument(model, options, message):
    with pytest.raises(ComproError, match=message):
        model.caption(**{"features": DEMO_FEATURES_PATH, **options})


def test_caption_accepts_every_kind_of_table(model, tmp_path):
    rows = [{"key": "cat", "regions": [[1]], "max_words": 2}, {"key": "coffee", "regions": [[0]], "max_words": 3}]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "controls.parquet")
    expected = model.caption(DEMO_FEATURES_PATH, table, id_column="key").to_pylist()
    assert [row["length_ok"] for row in expected] == [True, True]
    numpy_rows = [row | {"regions": np.array(row["regions"]), "max_words": np.int64(row["max_words"])} for row in rows]
    for controls in (numpy_rows, pd.DataFrame(rows, index=[7, 3]), table.to_reader(), tmp_path / "controls.parquet"):
        assert model.caption(DEMO_FEATURES_PATH, controls, id_column="key").to_pylist() == expected


def test_caption_applies_row_defaults(model):
    rows = [{"image_id": "cat", "mention": ["cat"], "prefix": "The"}, {"image_id": "cat", "mention": "cat"}]
    table = model.caption(DEMO_FEATURES_PATH, rows, max_words=np.int64(4), prefix="One", banned_words="dog,the cow")
    assert [caption.split()[0] for caption in table["caption"].to_pylist()] == ["The", "One"]
    assert max(table["n_words"].to_pylist()) <= 4


def test_caption_of_arrays_equals_caption_of_file(model, demo_images):
    cat = demo_images["cat"]
    arrays = {"features": cat.features, "boxes": cat.boxes, "size": cat.size.tolist(), "labels": cat.labels}
    expected = model.caption(DEMO_FEATURES_PATH, [{"image_id": "cat"}], mention="cat", max_words=3)
    assert model.caption({"cat": arrays}, mention="cat", max_words=3).to_pylist() == expected.to_pylist()
    table = model.caption(np.stack([cat.features] * 11), max_words=1, search=Search(beams=1))
    assert table["image_id"].to_pylist() == list(map(str, range(11)))
    assert model.caption(cat.features, max_words=1)["error"].to_pylist() == [None]


def test_caption_accepts_every_kind_of_images(model, stub_extractor, tmp_path):
    def caption_images(images):
        table = model.caption(images, max_words=3)
        return table["image_id"].to_pylist(), table["logprob"].to_pylist()

    paths = write_images(tmp_path, "b.png", "a.png")
    image_ids, logprobs = caption_images(paths)
    assert image_ids == ["b", "a"]
    assert logprobs[0] != logprobs[1]
    assert caption_images([create_image(0), create_image(1)]) == (["0", "1"], logprobs)
    assert caption_images({"x": create_image(0), 7: paths[1]}) == (["x", "7"], logprobs)
    assert caption_images(create_image(1)) == (["0"], pytest.approx(logprobs[1:], abs=0.1))


def test_extract_features_returns_source_with_image_errors(model, stub_extractor, tmp_path):
    images = {"good": create_image(1), "bad": tmp_path / "missing.png"}
    features = extract_features(images, tmp_path / "out.h5", boxes=[{"image_id": "good", "boxes": [0, 0, 4, 4]}])
    bad_row, good_row = model.caption(features, max_words=2).to_pylist()
    assert "missing.png does not exist" in bad_row["error"]
    assert good_row["caption"]
    with pytest.raises(ComproError, match="exists"):
        extract_features(images, features.path)


def test_score_captions_uses_row_defaults_and_references(model):
    table = model.caption(DEMO_FEATURES_PATH, max_words=2)
    references = [{"image_id": row["image_id"], "caption": row["caption"]} for row in table.to_pylist()]
    scores = score_captions(table, references)
    assert (scores["lp"], scores["rouge_l"]) == (100, pytest.approx(100))
    with pytest.raises(ComproError, match="1 invalid rows"):
        score_captions([{"caption": "a dog"}, {"caption": "a cat", "tense": "future"}])
