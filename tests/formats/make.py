"""Writes an archive with a small example of each stored format: `python -m tests.formats.make`.

Run it when a format changes, and keep the older archives.
"""

import shutil
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from compro_cli.export.bundle import BundleExporter
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2Model

from compro_cli.features.adapter_fitting import FeaturePair, fit_adapter
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.statistics import FeatureSignature, FeatureStatistics
from compro_cli.features.store import write_features
from compro_cli.formats.manifests import ADAPTER_FILE, CheckpointManifest, Precision, hash_checkpoint
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.training.config import TrainingOverrides, resolve_run_config
from tests.cli import run_cli

WORDS = [" red", " kite", " dog", " runs", " field", " ball", " two", " flies"]
CONTROLS = """\
{"image_id": "park", "mention": ["kite", "dog"], "min_words": 3, "max_words": 4, "tense": "v"}
{"image_id": "park", "regions": [2, 0, 1], "ordered": false, "max_words": 3}
{"image_id": "park", "regions": [1], "mention": ["café"], "prefix": "Two", "banned_words": ["ball"], "max_words": 4}
"""


@torch.no_grad()
def make_weights_compressible(network):
    """Fill each large parameter of `network` with a short repeating pattern, which keeps the archive small."""
    for parameter in network.parameters():
        if parameter.numel() > 2000:
            pattern = 0.02 * torch.randn(101)
            parameter.copy_(pattern.repeat(parameter.numel() // 101 + 1)[: parameter.numel()].view_as(parameter))
    return network.eval()


def write_formats(directory):
    torch.manual_seed(0)
    features = np.random.default_rng(0).standard_normal((20, 4, 8), np.float32)
    boxes = np.float32([[0, 0, 40, 30], [5, 5, 20, 10], [10, 12, 30, 25]])
    image = ImageFeatures("park", features[0, :3], boxes, np.array([40, 30]), ["image", "kite", "dog"])
    write_features(directory / "feats.h5", [image], "source-extractor")
    pairs = [FeaturePair(image_features[:3], image_features[:, ::-1]) for image_features in features]
    signature = FeatureSignature("source-extractor", FeatureStatistics.from_images([image]))
    adapter, _ = fit_adapter(pairs, signature, "target-extractor")

    settings = {"width": 8, "region_width": 8, "layers": 1, "heads": 1, "names": True, "length_bound": 4}
    config = resolve_run_config(TrainingOverrides(settings=settings), 8).model
    manifest = CheckpointManifest(
        trained=False,
        config=config,
        extractor="target-extractor",
        adapted=True,
        training_history={},
        validation_losses=[],
    )
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(WORDS, min_frequency=1, show_progress=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    vocabulary = torch.tensor(sorted(tokenizer.encode("".join(WORDS) + "<|endoftext|>").ids))
    checkpoint_directory = directory / "checkpoint"
    checkpoint_directory.mkdir()
    Checkpoint(manifest, make_weights_compressible(PromptNetwork(config)), vocabulary).save(
        checkpoint_directory, torch.float16
    )
    adapter.save(checkpoint_directory / ADAPTER_FILE)
    gpt2 = make_weights_compressible(
        GPT2Model(GPT2Config(n_layer=1, n_inner=8, n_positions=256, vocab_size=tokenizer.get_vocab_size()))
    ).requires_grad_(False)
    checkpoint = Checkpoint.load(checkpoint_directory)
    exporter = BundleExporter(
        checkpoint, hash_checkpoint(checkpoint_directory), partial(deepcopy, gpt2), tokenizer, adapter
    )
    exporter.write_bundle(directory / "bundle", Precision)

    (directory / "controls.jsonl").write_text(CONTROLS)
    for precision in Precision:
        options = ["--model", directory / "bundle", "--device", "cpu", "--precision", precision]
        output_path = directory / f"out-{precision}.parquet"
        run_cli("caption", directory / "feats.h5", directory / "controls.jsonl", "-o", output_path, *options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_formats(Path(temporary_directory))
        shutil.make_archive(
            str(Path(__file__).with_name(f"format-{CheckpointManifest.FORMAT}")), "xztar", temporary_directory
        )
