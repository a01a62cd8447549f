"""How well `image_similarity` separates an image's own captions from those of other images.

    python tests/benchmarks/similarity.py feats.h5 val.parquet

Each `reference` of the table is scored against its own image, and against every other image of the table.
"""

import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import typer

from compro_cli.extraction.similarity import SimilarityScorer, get_whole_image_feature
from compro_cli.features.statistics import normalize_vectors
from compro_cli.features.store import FeatureStore

THRESHOLDS = (0, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08)


def main(features: Path, table: Path, device: str = "auto", row_step: int = 1):
    """`row_step` selects every nth row. COCO's tables have five consecutive rows per image."""
    columns = pq.read_table(table, columns=["image_id", "reference"])[::row_step].to_pydict()
    image_ids, image_indices = np.unique(columns["image_id"], return_inverse=True)
    with FeatureStore(features) as store:
        image_features = np.stack([get_whole_image_feature(store.read_image(image_id)) for image_id in image_ids])
    scorer = SimilarityScorer(device)
    start_time = time.process_time()
    text_embeds = scorer.embed_captions(columns["reference"])
    print(f"{1000 * (time.process_time() - start_time) / len(text_embeds):.1f} ms of CPU time per caption")

    cosines = normalize_vectors(image_features) @ text_embeds.T  # (image_count, caption_count)
    is_own = np.arange(len(image_ids))[:, None] == image_indices
    win_rates = [(row[mask, None] > row[~mask]).mean() for row, mask in zip(cosines, is_own, strict=True)]
    print(f"{len(image_ids)} images, {len(text_embeds)} captions")
    print(f"an image's own caption ranks above another image's in {np.mean(win_rates):.2%} of the pairs")
    print(f"median cosine: own {np.median(cosines[is_own]):.3f}, other {np.median(cosines[~is_own]):.3f}")
    for threshold in THRESHOLDS:
        kept = np.mean(cosines[is_own] >= threshold)
        rejected = np.mean(cosines[~is_own] < threshold)
        print(f"threshold {threshold}: keeps {kept:.1%} of own captions, rejects {rejected:.1%} of the others")


if __name__ == "__main__":
    typer.run(main)
