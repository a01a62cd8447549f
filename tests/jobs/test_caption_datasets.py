"""`compro caption` with datasets as its input and its output. Each output is opened by its real consumer."""

import json
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from pycocotools.coco import COCO

from compro_cli.captioning.pipeline import CaptionPipeline
from compro_cli.engine.engine import load_engine
from compro_cli.engine.params import EngineConfig
from compro_cli.extraction.config import EXTRACTOR
from compro_cli.features.store import FeatureStore, write_features
from compro_cli.formats.bundle import Bundle
from compro_cli.jobs.demo import DEMO_FEATURES_PATH
from tests.cli import parse_json_lines, run_cli
from tests.stub_extraction import encode_image, install_stub_extractor, write_images, write_tar


@pytest.fixture(scope="module")
def engine(one_layer_bundle):
    return load_engine(Bundle.load(one_layer_bundle), EngineConfig())


@pytest.fixture
def run_caption(one_layer_bundle, engine, monkeypatch, tmp_path_factory, demo_images):
    monkeypatch.setattr("compro_cli.jobs.caption.load_engine", lambda *arguments: engine)  # Loading is most of a run.
    install_stub_extractor(monkeypatch, tmp_path_factory.mktemp("cache"), demo_images)
    options = ["--model", one_layer_bundle, "--beams", 1, "--max-words", 4]
    return lambda *arguments, **settings: run_cli("caption", *arguments, *options, **settings)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_last_path_is_controls_unless_it_holds_images(run_caption, tmp_path):
    paths = write_images(tmp_path, "b.png", "sub/a.png")
    rows = parse_json_lines(run_caption(paths[0], paths[1].parent).stdout)
    assert [(row["image_id"], row["file_name"]) for row in rows] == [("b", "b.png"), ("sub/a", "sub/a.png")]
    (row,) = parse_json_lines(run_caption(*paths, "-", rows=[{"file_name": "sub/a.png"}]).stdout)
    assert (row["image_id"], row["caption"]) == ("sub/a.png", rows[1]["caption"])


@pytest.mark.parametrize(
    "arguments", ["- -", "a.png --format txt", "a.png --format imagefolder -o a.csv", "a.png --id-column key"]
)
def test_invalid_combination_is_usage_error(arguments):
    assert run_cli("caption", *arguments.split(), status=2).stdout == ""


def test_extract_reads_tar_shards_with_id_column(run_caption, tmp_path):
    paths = [write_tar(tmp_path / f"{red}.tar", {f"00{red}.png": encode_image(red)}) for red in range(2)]
    options = ["--boxes", "-", "--id-column", "key"]
    run_cli("extract", *paths, "-o", tmp_path / "out.h5", *options, rows=[{"key": 1, "mention": "cat"}])
    with FeatureStore(tmp_path / "out.h5") as features:
        assert features.image_ids == ["000", "001"]


def test_only_compliant_omits_and_counts_rows(run_caption, tmp_path):
    rows = [{"image_id": "cat", "regions": [1], "labels": ["xylophone"]}, {"image_id": "cat"}, {"image_id": "missing"}]
    output_path = tmp_path / "out.parquet"
    result = run_caption(DEMO_FEATURES_PATH, "-", "--only-compliant", "-o", output_path, rows=rows, status=3)
    assert pq.read_table(output_path)["row"].to_pylist() == [1]
    assert "left out 2 rows" in result.stderr


def test_coco_output_opens_in_pycocotools(run_caption, tmp_path, demo_images):
    image_ids = ["COCO_val2014_000000037209", "000000000042", "cat", "42.jpg"]
    write_features(tmp_path / "in.h5", [replace(demo_images["cat"], image_id=name) for name in image_ids], EXTRACTOR)
    rows = [{"image_id": image_id} for image_id in [*image_ids, "missing"]]
    result = run_caption(tmp_path / "in.h5", "-", "--format", "coco", "-o", tmp_path / "out.json", rows=rows, status=3)
    assert "would both be 42" in result.stderr

    annotations = {"info": {}, "images": [{"id": image_id} for image_id in (37209, 42, "cat")], "annotations": []}
    (tmp_path / "annotations.json").write_text(json.dumps(annotations))
    results = COCO(tmp_path / "annotations.json").loadRes(str(tmp_path / "out.json"))
    assert [annotation["image_id"] for annotation in results.anns.values()] == [37209, 42, "cat"]
    assert all(annotation["caption"] for annotation in results.anns.values())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["own directory", "tar", "features"])
def test_image_folder_opens_in_datasets(run_caption, tmp_path, source):
    import datasets

    directory = tmp_path / "dataset"
    file_names = ["a.png", "sub/b.png"]
    input_path = directory
    if source == "tar":
        input_path = write_tar(tmp_path / "0.tar", {name: encode_image(red) for red, name in enumerate(file_names)})
    else:
        write_images(directory, *file_names)
    if source == "features":
        input_path = tmp_path / "features.h5"
        run_cli("extract", directory, "-o", input_path)
    run_caption(input_path, "--num-captions", 2, "--format", "imagefolder", "-o", directory / "metadata.jsonl")

    dataset = datasets.load_dataset("imagefolder", data_dir=str(directory), cache_dir=str(tmp_path / "hub"))["train"]
    actual = [(row["image_id"], row["rank"], row["image"].getpixel((0, 0))[0]) for row in dataset]
    assert actual == [("a", 0, 0), ("a", 1, 0), ("sub/b", 0, 1), ("sub/b", 1, 1)]
    assert dataset[0]["caption"] != dataset[1]["caption"]
    assert set(read_files(directory)) == {*file_names, "metadata.jsonl"}


@pytest.mark.slow
def test_image_folder_keeps_captions_of_images_named_like_splits(run_caption, tmp_path):
    import datasets

    write_images(tmp_path / "in", "COCO_val2014_1.png", "train/a.png", "valley.png")
    result = run_caption(tmp_path / "in", "--format", "imagefolder", "-o", tmp_path / "in", status=1)
    assert "for a split" in result.stderr
    run_caption(tmp_path / "in", "--format", "imagefolder", "-o", tmp_path / "out")
    dataset = datasets.load_dataset("imagefolder", data_dir=str(tmp_path / "out"), cache_dir=str(tmp_path / "hub"))
    assert list(dataset["train"]["image_id"]) == ["COCO_val2014_1", "train/a", "valley"]


def test_image_folder_never_replaces_an_image(run_caption, tmp_path):
    write_images(tmp_path / "in", "a.png", "b.png")
    write_images(tmp_path / "out", "b.png")
    result = run_caption(tmp_path / "in", "--format", "imagefolder", "-o", tmp_path / "out", "--overwrite", status=3)
    assert "b.png exists and differs" in result.stderr
    assert (tmp_path / "out/b.png").read_bytes() == encode_image(0)
    assert [row["file_name"] for row in parse_json_lines((tmp_path / "out/metadata.jsonl").read_text())] == ["a.png"]


def test_sidecars_replace_existing_files_only_with_overwrite(run_caption, tmp_path):
    write_images(tmp_path, "a.png", "sub/b.2.PNG")
    (tmp_path / "a.txt").write_text("edited")
    rows = [{"image_id": "sub/b.2", "prefix": "One"}, {"image_id": "a"}, {"file_name": "sub/b.2.PNG", "prefix": "Two"}]
    arguments = [tmp_path, "-", "--format", "txt", "-o", tmp_path]
    assert "1 existing sidecars were kept" in run_caption(*arguments, rows=rows).stderr
    assert set(read_files(tmp_path)) == {"a.png", "a.txt", "sub/b.2.PNG", "sub/b.2.txt"}
    assert (tmp_path / "a.txt").read_text() == "edited"
    assert [line[:3] for line in (tmp_path / "sub/b.2.txt").read_text().splitlines()] == ["One", "Two"]
    run_caption(*arguments, "--overwrite", rows=rows[1:2])
    assert 1 <= len((tmp_path / "a.txt").read_text().split()) <= 4
    assert (tmp_path / "a.txt").read_text() != "edited"


def test_sidecar_never_replaces_an_input(run_caption, tmp_path):
    write_images(tmp_path, "list.png")
    (tmp_path / "list.txt").write_text("list.png")
    run_caption(tmp_path / "list.txt", "--format", "txt", "-o", tmp_path, "--overwrite", status=3)
    assert (tmp_path / "list.txt").read_text() == "list.png"


@pytest.mark.parametrize(("format", "expected"), [("txt", {"a.txt"}), ("imagefolder", {"a.png", "metadata.jsonl"})])
def test_output_stays_inside_its_directory(run_caption, tmp_path, format, expected):
    directory = tmp_path / "out"
    directory.mkdir()
    (directory / "link").symlink_to(tmp_path)
    invalid_names = ["../up", f"{tmp_path}/absolute", "link/through", "x" * 300, "metadata.jsonl.partial/lock"]
    shard_path = write_tar(tmp_path / "0.tar", {f"{name}.png": encode_image(0) for name in ["a", *invalid_names]})
    result = run_caption(shard_path, "--format", format, "-o", directory, "--overwrite", status=3)
    assert f"{len(invalid_names)} errors" in result.stderr
    assert set(read_files(tmp_path)) == {"0.tar", *(f"out/{name}" for name in expected)}


@pytest.mark.parametrize(("format", "file_name"), [("txt", ""), ("imagefolder", "{}.jsonl"), ("coco", "{}.json")])
def test_interrupted_shards_match_uninterrupted_shards(run_caption, tmp_path, monkeypatch, format, file_name):
    shard_path = write_tar(tmp_path / "0.tar", {f"{index}.png": encode_image(index % 3) for index in range(6)})
    directory = tmp_path / "out"

    def run_shard(index, **settings):
        output_path = directory / file_name.format(index)
        return run_caption(shard_path, "--format", format, "-o", output_path, "--shard", f"{index}/2", **settings)

    for index in range(2):
        run_shard(index)
    expected = read_files(directory)
    shutil.rmtree(directory)

    write_results = CaptionPipeline.write_results

    def write_and_interrupt(*arguments):
        write_results(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CaptionPipeline, "write_results", write_and_interrupt)
        run_shard(0, status=130)
    run_shard(1)
    assert "resuming" in run_shard(0).stderr
    assert read_files(directory) == expected
    assert len(expected) == {"txt": 6, "imagefolder": 8, "coco": 2}[format]
