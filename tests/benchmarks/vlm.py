"""compro beside a small vision-language model that is prompted for the same controls, on the same photos.

    python -m tests.benchmarks.vlm IMAGES test.parquet --photos 100

Each photo's names, length and tense come from its first reference. Both models start from the image files, and neither
gets boxes. Loading the models is not timed.
"""

import time
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
import torch
import typer
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from compro_cli.api import Model
from compro_cli.formats.manifests import LENGTH_LEVELS
from compro_cli.text.tagging import classify_tense
from compro_cli.text.words import count_words
from tests.benchmarks.quality import compute_cider, format_share, has_names

VLM_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH_SIZE = 4
MAX_NEW_TOKENS = 48
PLAIN_PROMPT = "Write a short one-sentence caption for this image."
TENSE_INSTRUCTIONS = {
    "no v": 'Use no verb, as in "A red kite".',
    "be + v": 'Use "is" or "are", as in "A kite is rising".',
    "v-ing": 'Use an -ing verb without "is" or "are", as in "A kite rising".',
    "v": 'Use the simple present, as in "A kite rises".',
    "v-ed": 'Use a past participle, as in "A kite tied to a post".',
}


def build_prompt(row):
    if "mention" not in row:
        return PLAIN_PROMPT
    return (
        f"Write a one-sentence caption of {row['min_words']} to {row['max_words']} words for this image. "
        f"Include these words in this order: {', '.join(row['mention'])}. {TENSE_INSTRUCTIONS[row['tense']]}"
    )


def load_vlm(device):
    # The photos are smaller than one tile, so splitting them would only make the model 17 times slower.
    processor = AutoProcessor.from_pretrained(VLM_ID, do_image_splitting=False, padding_side="left")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = AutoModelForImageTextToText.from_pretrained(VLM_ID, dtype=dtype).to(device)

    def caption_batch(paths, rows):
        contents = [[{"type": "image"}, {"type": "text", "text": build_prompt(row)}] for row in rows]
        prompts = [
            processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            for content in contents
        ]
        images = [[Image.open(paths[row["image_id"]]).convert("RGB")] for row in rows]
        inputs = processor(text=prompts, images=images, padding=True, return_tensors="pt").to(device, dtype)
        token_ids = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS)[:, inputs["input_ids"].shape[1] :]
        # Only the first sentence counts, which favors the model.
        texts = processor.batch_decode(token_ids, skip_special_tokens=True)
        return [text.strip().partition(". ")[0].rstrip(".") for text in texts]

    def caption_rows(paths, rows):
        batches = (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))
        return [caption for batch in batches for caption in caption_batch(paths, batch)]

    return caption_rows


def load_compro(device):
    model = Model(device=device)

    def caption_rows(paths, rows):
        # Images in memory bypass the feature cache.
        images = {row["image_id"]: Image.open(paths[row["image_id"]]) for row in rows}
        return [text or "" for text in model.caption(images, rows, missing_mention="force")["caption"].to_pylist()]

    return caption_rows


def print_compliance(rows, captions):
    checks = {
        "names": [has_names(row | {"caption": caption}) for row, caption in zip(rows, captions, strict=True)],
        "length": [
            row["min_words"] <= count_words(caption) <= row["max_words"]
            for row, caption in zip(rows, captions, strict=True)
        ],
        "tense": [classify_tense(caption) == row["tense"] for row, caption in zip(rows, captions, strict=True)],
    }
    checks["all three"] = list(map(all, zip(*checks.values(), strict=True)))
    for name, values in checks.items():
        print(f"  {name} {format_share(values)}")


def main(image_directory: Path, table_path: Path, photos: int = 100, device: str = "cpu"):
    references = defaultdict(list)
    controls = {}
    for row in pq.read_table(table_path).to_pylist():
        references[row["image_id"]].append(row["reference"])
        if row["labels"] and row["length_level"] and len(controls) < photos:
            min_words, max_words = LENGTH_LEVELS["flickr"].ranges[row["length_level"] - 1]
            cells = {"mention": row["labels"], "min_words": min_words, "max_words": max_words, "tense": row["tense"]}
            controls.setdefault(row["image_id"], {"image_id": row["image_id"]} | cells)
    paths = {image_id: image_directory / f"{image_id}.jpg" for image_id in controls}
    controlled_rows = list(controls.values())
    experiments = {"no control": [{"image_id": image_id} for image_id in controls], "controls": controlled_rows}
    for model_name, load_model in (("compro", load_compro), (VLM_ID, load_vlm)):
        caption_rows = load_model(device)
        caption_rows(paths, [controlled_rows[0] | {"mention": ["sky"]}])  # This loads every model.
        for name, rows in experiments.items():
            start_time = time.perf_counter()
            captions = caption_rows(paths, rows)
            rate = len(rows) / (time.perf_counter() - start_time)
            cider = compute_cider(captions, [references[image_id] for image_id in controls])
            print(f"{model_name}, {name}: CIDEr-D {cider:.1f}, {rate:.2f} images a second, such as {captions[:3]}")
            if rows is controlled_rows:
                print_compliance(rows, captions)


if __name__ == "__main__":
    typer.run(main)
