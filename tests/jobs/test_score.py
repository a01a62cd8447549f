import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
from pycocotools.coco import COCO

from compro_cli.errors import ComproError
from compro_cli.evaluation.corpus import ReferencePooling
from compro_cli.jobs.score import ScoreJob, run_score_job
from tests.cli import format_json_lines, run_cli

ROWS = [
    {"image_id": "a", "caption": "A dog with a ball", "reference": "A dog with a ball.", "max_words": 5},
    {"image_id": "a", "caption": "A dog with a ball", "reference": "A ball near a dog", "max_words": 4},
    {"image_id": "b", "caption": "A kite is rising", "reference": "A kite is rising", "tense": "be + v"},
]


def score_rows(directory, rows, **job_options):
    table_path = directory / "rows.jsonl"
    table_path.write_text(format_json_lines(rows))
    scores, _ = run_score_job(ScoreJob((table_path,), **job_options))
    return scores


def test_score_measures_compliance_from_caption(tmp_path):
    scores = score_rows(tmp_path, ROWS)
    assert (scores["lp"], scores["tp"], scores["meteor"]) == (50, 100, None)


def test_score_prints_region_wording_and_overall_compliance():
    rows = [
        {"caption": "A brown dog", "mention": ["elephant"]},
        {"caption": "A brown dog", "mention": ["dog"], "banned_words": ["brown"]},
        {"caption": "A brown dog", "mention": ["dog"], "max_chars": 11},
        {"caption": "A brown dog", "mention": ["dog"], "prefix": "A brown"},
    ]
    printed_scores = dict(line.split() for line in run_cli("score", "-", rows=rows).stdout.splitlines()[:-1])
    assert printed_scores == {"LP": "100.00", "regions": "75.00", "wording": "50.00", "compliant": "50.00"}


def test_score_omits_compliance_without_controls(tmp_path):
    assert score_rows(tmp_path, [{"caption": "A dog"}])["compliant"] is None


def test_score_applies_recorded_defaults_and_signals(tmp_path):
    metadata = {"compro": json.dumps({"defaults": {"mention": ["cat"], "max_chars": 5}, "signals": ["regions"]})}
    pq.write_table(pa.table({"caption": ["A dog"], "max_words": [1]}, metadata=metadata), tmp_path / "out.parquet")
    scores, _ = run_score_job(ScoreJob((tmp_path / "out.parquet",)))
    assert (scores["regions_ok"], scores["lp"]) == (0, 100)


def test_score_warns_once_about_misnamed_column():
    result = run_cli("score", "-", rows=[{"caption": "A dog", "references": ["A dog"]}] * 600)
    assert result.stderr.count("the column references has no effect; did you mean reference?") == 1


def test_score_penalizes_noun_order_only_in_nw(tmp_path):
    scores = score_rows(tmp_path, ROWS)
    assert scores["iou"] == 1
    assert 2 / 3 < scores["nw"] < 0.8


def test_score_does_not_retokenize_tokenized_text(tmp_path):
    rows = [{"caption": "ready to bat", "reference": "ready to bat."}]
    assert score_rows(tmp_path, rows)["rouge_l"] == pytest.approx(100)
    result = run_cli("score", "-", "--tokenised", "--json", rows=rows)
    assert json.loads(result.stdout)["rouge_l"] == pytest.approx(100 * 2 / 3)


def test_score_normalizes_unicode(tmp_path):
    scores = score_rows(tmp_path, [{"caption": "A cafe\u0301 with a dog", "reference": "A caf\u00e9 with a dog"}])
    assert (scores["rouge_l"], scores["nw"]) == pytest.approx((100, 1))


def test_score_pools_references_of_different_regions_only_by_image(tmp_path):
    rows = [ROWS[0] | {"regions": [1, 2]}, ROWS[1] | {"regions": [2, 1]}]
    assert score_rows(tmp_path, rows)["rouge_l"] < 90
    assert score_rows(tmp_path, rows, pool=ReferencePooling.CONTROL)["rouge_l"] < 90
    assert score_rows(tmp_path, rows, pool=ReferencePooling.IMAGE)["rouge_l"] == pytest.approx(100)


def test_score_pools_references_by_region_sequence_alone(tmp_path):
    rows = [ROWS[0] | {"regions": [1, 2], "tense": "no v"}, ROWS[1] | {"regions": "[1.0, 2]", "mention": ["dog", None]}]
    scores = score_rows(tmp_path, rows, pool=ReferencePooling.CONTROL)
    assert scores["rouge_l"] == pytest.approx(100)
    assert "rows:2|skipped:0|with-references:1|pool:control" in scores["signature"]


def test_score_combines_tables_of_different_formats(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[:2]), tmp_path / "0.parquet")
    (tmp_path / "1.csv").write_text("My run\nCaption;Reference;Tense\nA kite is rising;A kite is rising;be + v\n")
    result = run_cli("score", tmp_path / "0.parquet", tmp_path / "1.csv", "--json")
    assert json.loads(result.stdout) == score_rows(tmp_path, ROWS)
    assert "3 captions are too few" in result.stderr


def test_score_reads_standard_input():
    assert "rows:3|" in run_cli("score", "-", rows=ROWS).stdout


def test_score_counts_and_skips_error_rows(tmp_path):
    scores = score_rows(tmp_path, [{"caption": "A dog", "min_words": 2}, {"caption": None, "error": "no such image"}])
    assert (scores["lp"], scores["cider"]) == (100, None)
    assert "rows:1|skipped:1" in scores["signature"]


@pytest.fixture
def coco_references_path(tmp_path):
    """The id of the first image is the name of the second, and the last image has no result."""
    captions_by_id = {
        1: ["A dog's ball.It is red!", "A dog's ball.It is red!", "The dog isn't on St. John St., is it?"],
        2: ["A kite (red) is rising over a beach.\n", "A kite is rising over 2.5 people"],
        3: ["A dog is rising over a beach"],
    }
    dataset = {
        "info": {},
        "images": [{"id": coco_id, "file_name": f"{coco_id - 1}.jpg"} for coco_id in captions_by_id],
        "annotations": [
            {"id": 10 * coco_id + index, "image_id": coco_id, "caption": caption}
            for coco_id, captions in captions_by_id.items()
            for index, caption in enumerate(captions)
        ],
    }
    (tmp_path / "captions.json").write_text(json.dumps(dataset))
    return tmp_path / "captions.json"


@pytest.mark.skipif(not shutil.which("java"), reason="requires Java")
def test_score_with_coco_references_matches_pycocoevalcap(tmp_path, coco_references_path):
    results_path = tmp_path / "results.json"
    results = [{"image_id": 1, "caption": "A dog's ball."}, {"image_id": 2, "caption": "A kite is rising over sand"}]
    results_path.write_text(json.dumps(results))
    coco = COCO(coco_references_path)
    references, hypotheses = (
        PTBTokenizer().tokenize({image_id: dataset.imgToAnns[image_id] for image_id in (1, 2)})
        for dataset in (coco, coco.loadRes(str(results_path)))
    )
    expected = {
        "bleu4": Bleu().compute_score(references, hypotheses, verbose=0)[0][3],
        "rouge_l": Rouge().compute_score(references, hypotheses)[0],
        "cider": Cider().compute_score(references, hypotheses)[0],
    }
    scores = json.loads(run_cli("score", results_path, "--references", coco_references_path, "--json").stdout)
    assert {name: scores[name] / 100 for name in expected} == pytest.approx(expected)


def test_score_finds_references_by_id_or_file_name_unless_ambiguous(coco_references_path):
    rows = [
        {"image_id": 1, "caption": "A dog's ball.It is red"},
        {"image_id": "0", "caption": "A dog's ball.It is red"},
        {"image_id": "1", "file_name": "1.jpg", "caption": "A kite is rising over 2.5 people"},
        {"image_id": "1", "caption": "A cat"},
        {"image_id": 9, "caption": "A cat"},
    ]
    result = run_cli("score", "-", "--references", coco_references_path, "--json", rows=rows, status=3)
    assert json.loads(result.stdout)["rouge_l"] == pytest.approx(100)
    assert "row 3: image_id '1' is the id of '0'" in result.stderr
    assert "row 4: image '9' is not in the references" in result.stderr


def test_score_rejects_java_metric_without_java(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ComproError, match="no `java` on the PATH"):
        score_rows(tmp_path, ROWS, java_metrics=("spice",))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="requires Java")
def test_score_meteor_is_100_for_exact_matches(tmp_path):
    assert score_rows(tmp_path, ROWS[::2], java_metrics=("meteor",))["meteor"] == 100
