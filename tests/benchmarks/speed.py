"""Captions per second of `compro caption`, beside transformers and CTranslate2 (`pip install ctranslate2`).

    python -m tests.benchmarks.speed --device cpu --precision fp32 --precision int8
    python -m tests.benchmarks.speed --device cuda --size large --random-weights

Each decodes 13 tokens with 5 beams after 110 prompt positions. compro runs an untrained paper preset, and is timed from
file to file, with one search per row. The peers are timed on decoding alone, at their best batch size.
"""

import gc
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import typer
from compro_cli.export.bundle import BundleExporter
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import GPT2Config, GPT2LMHeadModel

from compro_cli.captioning.config import PipelineConfig
from compro_cli.engine.params import EngineConfig, Search
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.store import FeatureSource, write_features
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import LENGTH_LEVELS, CheckpointManifest, ModelSize, Precision
from compro_cli.jobs.caption import CaptionJob, run_caption_job
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import EOS_TOKEN_ID
from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.tables.formats import TableFormat
from compro_cli.training.config import TrainingOverrides, resolve_run_config

PROMPT_LENGTH = 110
BEAM_COUNT = 5
NEW_TOKEN_COUNT = 13
REGION_COUNT = 36
FEATURE_DIM = 2048
ROWS_PER_IMAGE = 5
LAYER_AND_HEAD_COUNTS = {ModelSize.BASE: (12, 12), ModelSize.MEDIUM: (24, 16), ModelSize.LARGE: (36, 20)}
ROW_COUNTS = {"cpu": 160, "cuda": 32768}
PEER_BATCH_SIZES = {"cpu": (4, 8, 16, 32), "cuda": (64, 128, 256, 512, 1024)}
SENTENCE = (
    "a dog runs across the green field with its red ball while two children are watching from an old wooden bench"
)


def create_gpt2(size, random_weights):
    if not random_weights:
        return GPT2LMHeadModel.from_pretrained(size.repository).requires_grad_(False)
    torch.manual_seed(0)
    layer_count, head_count = LAYER_AND_HEAD_COUNTS[size]
    config = GPT2Config(n_embd=size.hidden_size, n_layer=layer_count, n_head=head_count)
    return GPT2LMHeadModel(config).eval().requires_grad_(False)


def write_inputs(directory, row_count):
    rng = np.random.default_rng(0)
    boxes = np.sort(rng.uniform(0, 500, (REGION_COUNT, 4)))
    images = (
        ImageFeatures(str(index), rng.standard_normal((REGION_COUNT, FEATURE_DIM), np.float32), boxes)
        for index in range(row_count // ROWS_PER_IMAGE + 1)
    )
    write_features(directory / "feats.h5", images, "random")
    word_count = NEW_TOKEN_COUNT - 1  # The last token is EOS.
    controls = {"labels": ["dog", "ball", "field"], "min_words": word_count, "max_words": word_count, "tense": "v"}
    rows = [
        controls | {"image_id": index // ROWS_PER_IMAGE, "regions": rng.permutation(REGION_COUNT)[:3, None].tolist()}
        for index in range(row_count)
    ]
    pq.write_table(pa.Table.from_pylist(rows), directory / "controls.parquet")
    pq.write_table(pa.Table.from_pylist(rows[:2]), directory / "warm-up.parquet")  # For imports and the tagger.


def write_untrained_bundle(output_directory, size, load_gpt2, precisions):
    """Export a random prompt network. Every token is a whole word, so 12 words and EOS are always 13 tokens."""
    overrides = TrainingOverrides("paper", size, length_levels=LENGTH_LEVELS["coco"])
    config = resolve_run_config(overrides, FEATURE_DIM).model
    manifest = CheckpointManifest(
        trained=False, config=config, extractor="random", training_history={}, validation_losses=[]
    )
    torch.manual_seed(0)
    checkpoint = Checkpoint(manifest, PromptNetwork(config).eval(), torch.arange(EOS_TOKEN_ID + 1))
    words = SENTENCE.split()
    tokenizer = Tokenizer(WordLevel({str(token_id): token_id for token_id in range(EOS_TOKEN_ID + 1)}))
    BundleExporter(checkpoint, "benchmark", load_gpt2, tokenizer).write_bundle(output_directory, precisions)
    tokens = [f" {words[token_id % len(words)]}" for token_id in range(EOS_TOKEN_ID)] + ["<|endoftext|>"]
    Bundle.load(output_directory).save_tokens(tokens)


def time_compro(directory, device, precision, controls_name="controls.parquet"):
    config = PipelineConfig(
        FeatureSource(directory / "feats.h5"),
        directory / controls_name,
        model=str(directory / "bundle"),
        search_params=Search(enforce=False),
    )
    engine_config = EngineConfig.from_options(device, precision)
    stats = run_caption_job(CaptionJob(config, engine_config, directory / "out.parquet", TableFormat.PARQUET, True))
    assert not stats.error_count and stats.compute_mean_scores()["length_ok"] == 1
    return stats.success_count / stats.elapsed_seconds


def measure_best_rate(decode_batch, batch_sizes):
    """Return the highest captions per second after a warm-up, and the batch size that reached it."""
    rates = []
    decode_batch(batch_sizes[0])
    for batch_size in batch_sizes:
        try:
            start_time = time.perf_counter()
            repeat_count = max(1, batch_sizes[-1] // 2 // batch_size)
            for _ in range(repeat_count):
                decode_batch(batch_size)
            rates.append((repeat_count * batch_size / (time.perf_counter() - start_time), batch_size))
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
    return max(rates)


def time_transformers(gpt2, device, precision):
    model = gpt2.to(device, torch.float16 if precision is Precision.FP16 else torch.float32)

    def decode_batch(batch_size):
        token_ids = model.generate(
            inputs_embeds=torch.randn(batch_size, PROMPT_LENGTH, model.config.n_embd, device=device, dtype=model.dtype),
            attention_mask=torch.ones(batch_size, PROMPT_LENGTH, dtype=torch.long, device=device),
            num_beams=BEAM_COUNT,
            pad_token_id=EOS_TOKEN_ID,
            min_new_tokens=NEW_TOKEN_COUNT,
            max_new_tokens=NEW_TOKEN_COUNT,
        )
        assert len(token_ids.cpu()[0]) == NEW_TOKEN_COUNT

    # On the CPU, larger batches are no faster.
    return measure_best_rate(decode_batch, PEER_BATCH_SIZES[device][: 2 if device == "cpu" else None])


def convert_for_ctranslate2(gpt2, directory):
    from ctranslate2.converters.transformers import GPT2Loader

    spec = GPT2Loader().get_model_spec(gpt2)
    spec.register_vocabulary([str(token_id) for token_id in range(EOS_TOKEN_ID + 1)])
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = str(EOS_TOKEN_ID)
    spec.validate()
    spec.optimize()
    directory.mkdir()
    spec.save(str(directory))


def time_ctranslate2(directory, device, precision):
    """CTranslate2 does not accept embeddings, so its prompt is PROMPT_LENGTH tokens."""
    import ctranslate2

    compute_type = {Precision.FP32: "float32", Precision.FP16: "float16", Precision.INT8: "int8"}[precision]
    generator = ctranslate2.Generator(
        str(directory), device, compute_type=compute_type, intra_threads=torch.get_num_threads()
    )
    rng = np.random.default_rng(0)

    def decode_batch(batch_size):
        results = generator.generate_batch(
            rng.integers(EOS_TOKEN_ID, size=(batch_size, PROMPT_LENGTH)).astype(str).tolist(),
            beam_size=BEAM_COUNT,
            include_prompt_in_result=False,
            min_length=NEW_TOKEN_COUNT,
            max_length=NEW_TOKEN_COUNT,
        )
        assert len(results[0].sequences_ids[0]) == NEW_TOKEN_COUNT

    return measure_best_rate(decode_batch, PEER_BATCH_SIZES[device])


def print_peer_rate(name, compro_rate, peer_rate, batch_size):
    print(
        f"  {name} {peer_rate:.1f} at batch {batch_size}: compro is {compro_rate / peer_rate:.2f} times as fast",
        flush=True,
    )
    gc.collect()
    torch.cuda.empty_cache()


def main(
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    size: ModelSize = ModelSize.BASE,
    precision: Annotated[list[Precision] | None, typer.Option(help="Repeatable.")] = None,
    random_weights: Annotated[bool, typer.Option(help="Use a random GPT-2, which needs no download.")] = False,
    with_transformers: Annotated[bool, typer.Option(help="Also time transformers, which is far slower.")] = False,
    rounds: int = 1,
):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_inputs(directory, ROW_COUNTS[device])
        precisions = precision or [Precision.FP16 if device == "cuda" else Precision.FP32]
        # The export verifies each precision against torch on the CPU.
        write_untrained_bundle(
            directory / "bundle", size, lambda: create_gpt2(size, random_weights).transformer, precisions
        )
        logprobs = {}
        for warm_up_device in dict.fromkeys(["cpu", device]):
            time_compro(directory, warm_up_device, precisions[0], "warm-up.parquet")
            logprobs[warm_up_device] = pq.read_table(directory / "out.parquet")["logprob"].to_numpy()
        if device != "cpu":
            print(f"largest logprob difference from the CPU: {abs(logprobs[device] - logprobs['cpu']).max():.4f}")
        convert_for_ctranslate2(create_gpt2(size, random_weights), directory / "ctranslate2")
        for run_precision in precisions * rounds:
            rate = time_compro(directory, device, run_precision)
            print(f"{size} {device} {run_precision}: compro {rate:.1f} captions/s", flush=True)
            gc.collect()
            print_peer_rate("CTranslate2", rate, *time_ctranslate2(directory / "ctranslate2", device, run_precision))
            if with_transformers and run_precision is not Precision.INT8:
                print_peer_rate(
                    "transformers", rate, *time_transformers(create_gpt2(size, random_weights), device, run_precision)
                )


if __name__ == "__main__":
    typer.run(main)
