"""Measures how many region sets of a control table `compro align` reproduces.

compro align IMAGES expected.parquet --annotations instances.json --holdout 0 -o tables
python -m tests.benchmarks.alignment expected.parquet tables/train.parquet
"""

import sys
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
from scipy.optimize import linear_sum_assignment

from compro_cli.features.boxes import compute_box_iou

MIN_IOU = 0.5


def read_sets(path):
    """Return {(image id, caption, start, end): normalized boxes}."""
    return {
        (row["image_id"], row["reference"], *span): np.array(boxes) / np.tile(row["image_size"], 2)
        for row in pq.read_table(path).to_pylist()
        if row["spans"]
        for span, boxes in zip(row["spans"], row["boxes"], strict=True)
    }


def compare_sets(expected_boxes, boxes):
    if boxes is None:
        return "missing"
    is_match = compute_box_iou(expected_boxes, boxes) >= MIN_IOU
    match_count = is_match[linear_sum_assignment(is_match, maximize=True)].sum()
    if match_count == len(expected_boxes) == len(boxes):
        return "every box matches"
    return "some boxes match" if match_count else "no box matches"


def main():
    expected_sets, aligned_sets = map(read_sets, sys.argv[1:])
    outcomes = Counter(compare_sets(boxes, aligned_sets.get(key)) for key, boxes in expected_sets.items())
    print(f"{len(expected_sets)} expected sets; {len(aligned_sets.keys() - expected_sets.keys())} additional sets")
    for outcome, count in outcomes.most_common():
        print(f"{outcome}: {count / len(expected_sets):.1%}")


if __name__ == "__main__":
    main()
