"""The `adapt` job: fit a feature adapter, so that a checkpoint accepts another detector's features."""

import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from compro_cli.bundle_cache import resolve_checkpoint
from compro_cli.errors import ComproError, RowError
from compro_cli.extraction.config import EXTRACTOR, WHOLE_IMAGE_BOX
from compro_cli.extraction.encoder import RegionEncoder
from compro_cli.extraction.image_sets import ImageFile, find_images
from compro_cli.extraction.images import DecodedImage, read_image
from compro_cli.features.adapter import Adapter
from compro_cli.features.adapter_fitting import FeaturePair, fit_adapter
from compro_cli.features.statistics import FeatureSignature, sample_statistics
from compro_cli.features.store import FeatureSource, FeatureStore
from compro_cli.formats.manifests import ADAPTER_FILE, CheckpointManifest
from compro_cli.parallel import map_in_threads
from compro_cli.progress import JobStats, create_progress_bar, log
from compro_cli.storage.files import validate_output_directory
from compro_cli.storage.staging import open_staging_directory
from compro_cli.tables.image_ids import ImageIdResolver

_MIN_IMAGE_COUNT = 10
_RECOMMENDED_IMAGE_COUNT = 500
_BATCH_SIZE = 8


@dataclass(frozen=True, slots=True)
class AdaptJob:
    features: FeatureSource
    image_source: Path  # A directory or a list of paths.
    output_directory: Path
    model: str = "base"
    max_image_count: int = 2000
    device: str = "auto"
    overwrite: bool = False


@dataclass(frozen=True, slots=True)
class _SourceExample:
    features: np.ndarray  # (region_count, source_feature_dim)
    image: DecodedImage
    boxes: np.ndarray  # (region_count + 1, 4), normalized xyxy. The last box is the whole image.


def run_adapt_job(job: AdaptJob) -> JobStats:
    """Write a copy of `job.model` with an adapter for `job.features`, and return the counts of images and errors."""
    stats = JobStats()
    checkpoint_directory = resolve_checkpoint(job.model)
    manifest = CheckpointManifest.load(checkpoint_directory)
    if manifest.extractor != EXTRACTOR:
        raise ComproError(
            f"--model {job.model} was trained on features from {manifest.extractor or 'an unnamed extractor'}; "
            f"expected those of `compro extract`, {EXTRACTOR}"
        )
    validate_output_directory(job.output_directory, CheckpointManifest.FILE, job.overwrite)

    with FeatureStore(job.features) as store:
        image_files = _subsample_evenly(_match_images(store, job.image_source), job.max_image_count)
        statistics = sample_statistics(store, list(image_files), _RECOMMENDED_IMAGE_COUNT)
        source_signature = FeatureSignature(store.extractor, statistics)
        pairs = _build_feature_pairs(store, image_files, len(statistics.mean), job.device, stats)
    _validate_image_count(len(pairs))
    adapter, cosine_similarity = fit_adapter(pairs, source_signature, EXTRACTOR)
    log.info("on held-out images, adapted and extracted features have a cosine similarity of %.2f", cosine_similarity)
    _write_checkpoint(job, checkpoint_directory, manifest, adapter)
    stats.success_count = len(pairs)
    return stats


def _match_images(store: FeatureStore, image_source: Path) -> dict[str, ImageFile]:
    """Return {image id in `store`: file} for the images in `image_source` that have features."""
    image_files = find_images(image_source)
    id_resolver = ImageIdResolver(image_files, str(image_source))
    matched_files = {}
    last_error = None
    for image_id in store.image_ids:
        try:
            matched_files[image_id] = image_files[id_resolver.resolve_id(image_id)]
        except RowError as error:
            last_error = error
    if not matched_files:
        raise ComproError(f"no image_id in {store.path} matches an image file: {last_error}")
    return matched_files


def _subsample_evenly(image_files: Mapping[str, ImageFile], max_count: int) -> dict[str, ImageFile]:
    items = list(image_files.items())
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    return dict(items[index] for index in indices)


def _build_feature_pairs(
    store: FeatureStore, image_files: Mapping[str, ImageFile], feature_dim: int, device_name: str, stats: JobStats
) -> list[FeaturePair]:
    """Pair each image's features in `store` with the encoder's features of the same boxes."""

    def load_example(image_id: str) -> _SourceExample:
        regions = store.read_image(image_id)
        image = read_image(image_files[image_id])
        regions.validate_feature_dim(feature_dim)
        if regions.boxes is None:
            raise ComproError(
                f"image_id {image_id!r} has no boxes in {store.path}; `adapt` needs a box for each region"
            )
        boxes = np.vstack([regions.get_normalized_boxes(image.size).clip(0, 1), WHOLE_IMAGE_BOX])
        return _SourceExample(regions.features, image, boxes)

    encoder = RegionEncoder(device_name)
    pairs: list[FeaturePair] = []
    load_results = map_in_threads(load_example, image_files, thread_count=_BATCH_SIZE, prefetch_count=_BATCH_SIZE)
    with closing(load_results), create_progress_bar("encoding", "images", len(image_files)) as progress_bar:
        while batch := list(islice(load_results, _BATCH_SIZE)):
            examples = []
            for result in batch:
                if isinstance(result, RowError):
                    stats.record_error(str(result))
                else:
                    examples.append(result)
            if examples:
                pairs += _encode_examples(encoder, examples)
            progress_bar.update(len(batch))
    return pairs


def _encode_examples(encoder: RegionEncoder, examples: list[_SourceExample]) -> list[FeaturePair]:
    images = [example.image.pixels for example in examples]
    targets = encoder.encode_regions(images, [example.boxes for example in examples])
    return [FeaturePair(example.features, target) for example, target in zip(examples, targets, strict=True)]


def _validate_image_count(image_count: int) -> None:
    if image_count < _MIN_IMAGE_COUNT:
        raise ComproError(
            f"only {image_count} images have usable features and boxes; expected at least {_MIN_IMAGE_COUNT}"
        )
    if image_count < _RECOMMENDED_IMAGE_COUNT:
        log.warning(
            "fitting on only %d images, so captions may be generic; at least %d are recommended",
            image_count,
            _RECOMMENDED_IMAGE_COUNT,
        )


def _write_checkpoint(job: AdaptJob, source_directory: Path, manifest: CheckpointManifest, adapter: Adapter) -> None:
    """Write `manifest`, `adapter` and the weights in `source_directory` to the output atomically."""
    weights_file = CheckpointManifest.WEIGHTS_FILE
    with open_staging_directory(job.output_directory, overwrite=job.overwrite) as staging:
        staging.output_path.mkdir()
        shutil.copyfile(source_directory / weights_file, staging.output_path / weights_file)
        adapter.save(staging.output_path / ADAPTER_FILE)
        manifest.model_copy(update={"adapted": True}).save(staging.output_path)
