"""How often a name that is in an image is located, and how often an absent name is refused.

    python tests/benchmarks/locating.py test.parquet images feats.h5 --image-count 150 --scores scores.json

The table needs `labels` and `reference`. Only the detected labels are read from the features.

A present name is an entry of the image's `labels`. An absent name is drawn from the other images' `labels`, and is not
related to any noun of this image's references, directly or through a detected label. References omit much, such as
walls and the sky, so some of these names are in fact present.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import typer

from compro_cli.extraction.config import LOCATOR
from compro_cli.extraction.image_sets import find_images
from compro_cli.extraction.images import read_image
from compro_cli.extraction.locator import NameLocator
from compro_cli.features.store import FeatureStore
from compro_cli.text.names import find_first_name
from compro_cli.text.synonyms import find_labels_for_name
from compro_cli.text.tagging import extract_nouns

ABSENT_CANDIDATES_PER_IMAGE = 12
THRESHOLDS = sorted({0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, LOCATOR.min_score})


def read_detected_labels(features_path, image_ids):
    """Return {image id: detected labels}."""
    detected_labels = {}
    with FeatureStore(features_path) as store:
        for image_id in image_ids:
            image = store.read_image(image_id)
            requested_indices = image.get_requested_indices()
            detected_labels[image_id] = [
                label for index, label in enumerate(image.labels) if index not in requested_indices
            ]
    return detected_labels


def is_absent(name, references, detected_labels):
    nouns = [noun for reference in references for noun in extract_nouns(reference)]
    if find_first_name(" ".join(references), [name]) or find_labels_for_name(name, nouns):
        return False
    # "man" may be the references' "skier", if both match the detected "person".
    label_indices = set(find_labels_for_name(name, detected_labels))
    return all(label_indices.isdisjoint(find_labels_for_name(noun, detected_labels)) for noun in nouns)


def sample_names(table_path, features_path, image_count):
    """Return {image id: (detected labels, present names, absent names)} for a seeded sample of the images."""
    references = defaultdict(list)
    names = defaultdict(list)
    for row in pq.read_table(table_path).to_pylist():
        references[row["image_id"]].append(row["reference"])
        names[row["image_id"]] += [label.casefold() for label in row["labels"] or ()]
    rng = np.random.default_rng(0)
    image_ids = rng.permutation(sorted(names))[:image_count].tolist()
    all_names = [name for image_names in names.values() for name in image_names]
    samples = {}
    for image_id, labels in read_detected_labels(features_path, image_ids).items():
        candidates = rng.choice(all_names, ABSENT_CANDIDATES_PER_IMAGE).tolist()
        absent_names = [name for name in candidates if is_absent(name, references[image_id], labels)]
        samples[image_id] = (labels, names[image_id], absent_names)
    return samples


def compute_scores(samples, image_source):
    """Return {image id: {name: the best box's score}}."""
    image_paths = find_images(image_source)
    locator = NameLocator("auto")
    scores = {}
    for image_id, (_, present_names, absent_names) in samples.items():
        names = sorted({*present_names, *absent_names})
        _, box_scores = locator.score_boxes(read_image(image_paths[image_id]).pixels, names)
        scores[image_id] = dict(zip(names, box_scores.max(axis=1).tolist(), strict=True))
    return scores


def print_rates(samples, scores):
    present_scores = []
    absent_scores = []
    for image_id, (labels, present_names, absent_names) in samples.items():
        for names, name_scores in ((present_names, present_scores), (absent_names, absent_scores)):
            name_scores += [np.inf if find_labels_for_name(name, labels) else scores[image_id][name] for name in names]
    print(f"{len(samples)} images, {len(present_scores)} present names, {len(absent_scores)} absent names")
    for threshold in [*THRESHOLDS, np.inf]:
        located = np.mean(np.array(present_scores) >= threshold)
        refused = np.mean(np.array(absent_scores) < threshold)
        note = {LOCATOR.min_score: " (default)", np.inf: " (labels only)"}.get(threshold, "")
        print(f"min_score {threshold}{note}: {located:.1%} located, {refused:.1%} refused")


def main(table: Path, images: Path, features: Path, image_count: int = 150, scores: Path | None = None):
    """`scores` is a JSON file that caches the open-vocabulary detector's scores for the same sample."""
    samples = sample_names(table, features, image_count)
    if scores and scores.exists():
        name_scores = json.loads(scores.read_text())
    else:
        name_scores = compute_scores(samples, images)
        if scores:
            scores.write_text(json.dumps(name_scores))
    print_rates(samples, name_scores)


if __name__ == "__main__":
    typer.run(main)
