"""The similarity of captions from adapted features to those from compro's own features, on held-out images.

    python tests/benchmarks/adapter.py bottom-up.h5 held-out-images [--model adapted]

Both get the same boxes. Each adapted caption is scored against the native caption of the same image, and against that
of another image as a baseline.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from compro_cli.api import Model
from compro_cli.features.store import FeatureStore
from compro_cli.metrics.aggregate import EvaluationItem, compute_accuracy_metrics
from compro_cli.text.vectors import WordVectors

REGION_SET_COUNT = 2
EXAMPLE_COUNT = 10


def build_box_controls(features_path, image_directory):
    """Return a row for each image in `image_directory`, with its first REGION_SET_COUNT boxes in `features_path`."""
    with FeatureStore(features_path) as store:
        images = [store.read_image(path.stem) for path in sorted(image_directory.iterdir())]
    return pa.table(
        {
            "image_id": [image.image_id for image in images],
            "boxes": [image.get_normalized_boxes()[:REGION_SET_COUNT, None].tolist() for image in images],
            "image_size": np.ones((len(images), 2)).tolist(),
        }
    )


def print_comparison(control_name, native_captions, adapted_captions):
    references_by_name = {"the same image": native_captions, "another image": native_captions[1:] + native_captions[:1]}
    for reference_name, references in references_by_name.items():
        pairs = zip(adapted_captions, references, strict=True)
        items = [EvaluationItem(caption, [reference]) for caption, reference in pairs]
        scores = compute_accuracy_metrics(items, WordVectors.load_packaged())
        formatted_scores = ", ".join(f"{metric} {score:.2f}" for metric, score in scores.items())
        print(f"{control_name}, against {reference_name}: {formatted_scores}")
    for native_caption, adapted_caption in zip(native_captions[:EXAMPLE_COUNT], adapted_captions, strict=False):
        print(f"  native: {native_caption}\n  adapted: {adapted_caption}")


def main(features_path: Path, image_directory: Path, model: str = "base"):
    box_controls = build_box_controls(features_path, image_directory)
    controls_by_name = {
        "no control": box_controls.select(["image_id"]),
        f"the detector's first {REGION_SET_COUNT} boxes": box_controls,
    }
    with tempfile.TemporaryDirectory() as directory:
        box_table_path = Path(directory, "boxes.parquet")
        native_features_path = Path(directory, "native.h5")
        pq.write_table(box_controls, box_table_path)
        extract_arguments = [image_directory, "-o", native_features_path, "--boxes", box_table_path]
        subprocess.run([sys.executable, "-m", "compro_cli", "extract", *extract_arguments], check=True)
        loaded_model = Model(model)
        for control_name, controls in controls_by_name.items():
            native_captions = loaded_model.caption(native_features_path, controls)["caption"].to_pylist()
            adapted_captions = loaded_model.caption(features_path, controls)["caption"].to_pylist()
            print_comparison(control_name, native_captions, adapted_captions)


if __name__ == "__main__":
    typer.run(main)
