import pytest

from compro_cli.formats.manifests import CheckpointManifest
from tests.cli import parse_json_lines, run_cli
from tests.training.runs import (
    FEATURES_PATH,
    NO_REGULARIZATION,
    SMALL_MODEL,
    TABLE_PATH,
    format_settings,
    run_train,
    train_checkpoint,
)


@pytest.mark.slow
def test_trained_model_reproduces_its_references(tmp_path, one_layer_gpt2):
    settings = NO_REGULARIZATION | {"learning_rate": 1e-2, "length_bound": 0, "hide_boxes": 1, "drop_detections": 0}
    losses = train_checkpoint(tmp_path / "model", "--epochs", 40, **settings, **SMALL_MODEL).validation_losses
    assert len(losses) == 40
    assert min(losses) < losses[0] / 4

    rows = [row | {"length_level": 1, "tense": "v"} for row in parse_json_lines(TABLE_PATH.read_text())[:2]]
    result = run_cli("caption", FEATURES_PATH, "-", "--model", tmp_path / "model", "--length-rule", "off", rows=rows)
    assert [row["caption"] for row in parse_json_lines(result.stdout)] == ["A cat stares", "A cup stands on a table"]


@pytest.mark.slow
def test_untrained_paper_model_warns_and_requires_its_signals(tmp_path, one_layer_gpt2):
    options = ["--epochs", 0, "--preset", "paper", "--signals", "length"]
    assert not train_checkpoint(tmp_path / "model", *options, **SMALL_MODEL).trained
    assert "untrained" in run_cli("export", "--checkpoint", tmp_path / "model", "-o", tmp_path / "bundle").stderr

    rows = [{"image_id": "cat", "max_words": 3, "tense": "v"}, {"image_id": "cat"}]
    result = run_cli("caption", FEATURES_PATH, "-", "--model", tmp_path / "bundle", rows=rows, status=3)
    valid_row, invalid_row = parse_json_lines(result.stdout)
    assert "untrained" in result.stderr
    assert "not trained with tense" in result.stderr
    assert (valid_row["length_ok"], valid_row["tense_ok"]) == (True, None)
    assert "needs length on every row" in invalid_row["error"]


@pytest.mark.slow
def test_train_omits_heads_without_training_examples(tmp_path, one_layer_gpt2):
    table_path = tmp_path / "rows.jsonl"
    table_path.write_text('{"image_id": "cat", "regions": [1], "reference": "A cat"}')
    result = run_train(tmp_path / "model", table_path=table_path, epochs=1, **SMALL_MODEL)
    model_config = CheckpointManifest.load(tmp_path / "model").config
    assert (model_config.has_gate, model_config.has_sorter) == (False, False)
    assert "no gate, because no row has spans" in result.stderr
    assert "no sorter, because no row has two or more region sets" in result.stderr


@pytest.mark.slow
def test_train_on_plain_captions_holds_out_an_image_and_applies_weights(tmp_path, one_layer_gpt2):
    table_path = tmp_path / "captions.csv"
    table_path.write_text(
        "image_id,reference,sampling_weight\ncat,Photo: a cat on a rug,9\ncoffee,Photo: a cup on a table,9\n"
    )
    settings = format_settings(epochs=1, int8=False, named=1)
    result = run_cli("train", FEATURES_PATH, table_path, "--init", "base", "-o", tmp_path / "model", *settings)
    assert "holding out 1 of 2 images" in result.stderr
    assert "the references contain :, which" in result.stderr
    assert "1 examples" in result.stderr
    assert "9/9" in result.stderr
    assert CheckpointManifest.load(tmp_path / "model").config.has_sorter


def test_train_without_val_rejects_a_single_image(tmp_path):
    table_path = tmp_path / "captions.csv"
    table_path.write_text("image_id,reference\ncat,A cat\ncat,A pet\n")
    assert "only one image" in run_cli("train", FEATURES_PATH, table_path, "-o", tmp_path / "model", status=1).stderr


def test_train_rejects_invalid_teacher(tmp_path):
    teacher_directory = tmp_path / "teacher"
    run_train(teacher_directory, "--levels", "coco", epochs=0, **SMALL_MODEL)
    options = ["--init", "base", "--teacher", teacher_directory]
    assert "requires --imitate" in run_train(tmp_path / "student", *options, status=2).stderr
    assert "--teacher has length levels" in run_train(tmp_path / "student", *options, "--imitate", status=1).stderr
    assert "another output" in run_train(teacher_directory, *options, "--imitate", "--overwrite", status=1).stderr


def test_train_rejects_table_without_valid_rows(tmp_path):
    table_path = tmp_path / "rows.jsonl"
    table_path.write_text('{"image_id": "cat"}')
    assert (
        "no row to train on; row 0: reference" in run_train(tmp_path / "model", table_path=table_path, status=1).stderr
    )
    assert list(tmp_path.iterdir()) == [table_path]
