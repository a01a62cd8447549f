"""Rebuilds the word vectors, the demo's features and the README's screenshot: `python tests/make_assets.py`."""

import shutil
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np

from compro_cli.assets import WORD_VECTORS
from compro_cli.captioning.config import PipelineConfig
from compro_cli.extraction.image_sets import find_images
from compro_cli.features.store import FeatureSource
from compro_cli.formats.manifests import ModelSize
from compro_cli.jobs.caption import CaptionJob, run_caption_job
from compro_cli.jobs.demo import DEMO_CONTROLS_PATH, DEMO_FEATURES_PATH
from compro_cli.jobs.extract import ExtractJob, run_extract_job
from compro_cli.jobs.report import ReportJob, run_report_job

WORD_VECTOR_DIM = 96
# The first principal components encode a word's frequency and part of speech more than its meaning.
SKIPPED_COMPONENT_COUNT = 3
MAX_QUANTIZED_VALUE = 31
SCREENSHOT_PATH = Path(__file__).parents[1] / "docs" / "report.jpg"
SCREENSHOT_ROW_INDICES = (2, 4, 7, 8)
SKIMAGE_FILE_BY_IMAGE_ID = {
    "astronaut": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "photographer": "camera.png",
}


def write_word_vectors():
    """Project GPT-2's embeddings of lowercase whole words onto their principal components, and save them as int8."""
    # The tests import this module for copy_demo_images, which needs neither torch nor playwright.
    from compro_cli.models.gpt2 import EOS_TOKEN_ID, load_gpt2, load_tokenizer

    tokens = load_tokenizer(ModelSize.BASE).batch_decode([[token_id] for token_id in range(EOS_TOKEN_ID)])
    word_by_token_id = {
        token_id: token[1:]
        for token_id, token in enumerate(tokens)
        if token[0] == " " and token[1:].isalpha() and token.islower()
    }
    embeddings = load_gpt2(ModelSize.BASE).wte.weight[list(word_by_token_id)].numpy()
    embeddings = embeddings - embeddings.mean(axis=0)
    components = np.linalg.eigh(embeddings.T @ embeddings).eigenvectors[:, ::-1]
    vectors = embeddings @ components[:, SKIPPED_COMPONENT_COUNT : SKIPPED_COMPONENT_COUNT + WORD_VECTOR_DIM]
    vectors = np.round(MAX_QUANTIZED_VALUE * vectors / abs(vectors).max(axis=1, keepdims=True)).astype(np.int8)
    words = np.frombuffer(" ".join(word_by_token_id.values()).encode(), np.uint8)
    np.savez_compressed(WORD_VECTORS, words=words, vectors=vectors)


def copy_demo_images(directory):
    """Copy the demo's images from scikit-image into `directory`, and return `directory`."""
    for image_id, file_name in SKIMAGE_FILE_BY_IMAGE_ID.items():
        shutil.copy(files("skimage") / "data" / file_name, directory / f"{image_id}.png")
    return directory


def write_report_screenshot(image_directory):
    """Caption the demo, build a report of SCREENSHOT_ROW_INDICES in `image_directory`, and save a screenshot of it."""
    from playwright.sync_api import sync_playwright

    source = FeatureSource(DEMO_FEATURES_PATH)
    captions_path = image_directory / "demo.jsonl"
    report_path = image_directory / "report.html"
    run_caption_job(CaptionJob(PipelineConfig(source, DEMO_CONTROLS_PATH), output_path=captions_path))
    lines = captions_path.read_text().splitlines(keepends=True)
    captions_path.write_text("".join(lines[row_index] for row_index in SCREENSHOT_ROW_INDICES))
    run_report_job(ReportJob(captions_path, image_directory, report_path, source))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 400})
        page.goto(report_path.as_uri())
        page.screenshot(path=SCREENSHOT_PATH, full_page=True, quality=85)


def main():
    write_word_vectors()
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = copy_demo_images(Path(temporary_directory))
        run_extract_job(
            ExtractJob(
                find_images(image_directory), DEMO_FEATURES_PATH, (DEMO_CONTROLS_PATH,), device="cpu", overwrite=True
            )
        )
        write_report_screenshot(image_directory)


if __name__ == "__main__":
    main()
