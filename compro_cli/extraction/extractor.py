"""The extraction pipeline: decoding, detection and encoding, each in its own threads."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from compro_cli.devices import CPU, count_usable_cores
from compro_cli.errors import RowError
from compro_cli.extraction.config import DETECTOR, ENCODER, WHOLE_IMAGE_BOX
from compro_cli.extraction.detector import Detections, Detector
from compro_cli.extraction.encoder import RegionEncoder
from compro_cli.extraction.locator import NameLocator
from compro_cli.extraction.pixels import resize_image
from compro_cli.extraction.tasks import ExtractionInput, ExtractionTask
from compro_cli.features.image_features import MAX_REGIONS, ImageFeatures, RegionOrigin
from compro_cli.parallel import map_in_threads, map_with_prefetch
from compro_cli.progress import create_progress_bar, log
from compro_cli.signals.region_names import WHOLE_IMAGE_LABEL

_CUDA_BATCH_SIZE = 32
_CUDA_THREAD_COUNT = 3  # One thread waits for the device, while the others prepare or finish their batches.
_MAX_DECODE_THREAD_COUNT = 16
_DECODE_PREFETCH_COUNT = 2 * _CUDA_BATCH_SIZE

_Item = TypeVar("_Item")
_Result = tuple[int, ImageFeatures | RowError]


class _LoadedImage(NamedTuple):
    key: int
    source: ExtractionInput
    detector_image: Image.Image
    encoder_image: Image.Image


class _DetectedImage(NamedTuple):
    image: _LoadedImage
    detections: Detections
    unmatched_names: list[str]


class _Region(NamedTuple):
    box: np.ndarray  # (4,), normalized xyxy.
    label: str
    origin: RegionOrigin


class FeatureExtractor:
    """The detectors and the region encoder, on one device.

    On the CPU, each core runs one image at a time, which needs no synchronization inside the models.
    """

    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._detector = Detector(device_name, thread_count=1)
        log.info("extracting on %s", self._detector.device)
        self._encoder = RegionEncoder(device_name, thread_count=1)
        self._locator: NameLocator | None = None
        is_cpu = self._detector.device == CPU
        self._batch_size = 1 if is_cpu else _CUDA_BATCH_SIZE
        self._thread_count = count_usable_cores() if is_cpu else _CUDA_THREAD_COUNT

    def extract_features(self, images: Iterator[_LoadedImage]) -> Generator[_Result]:
        """Yield the key and the regions of each of `images`, in order."""
        batches = iter(lambda: list(islice(images, self._batch_size)), [])
        executor = ThreadPoolExecutor(self._thread_count)
        try:
            detected_batches = map_with_prefetch(executor, self._detect_objects, batches, self._thread_count)
            prepared_batches = map(self._load_locator_if_needed, detected_batches)
            for results in map_with_prefetch(executor, self._encode_regions, prepared_batches, self._thread_count):
                yield from results
        finally:
            executor.shutdown(cancel_futures=True)

    def _pad_batch(self, items: list[_Item]) -> list[_Item]:
        """Repeat the last of `items`. Rounding depends on the batch's shape, which must not depend on other images."""
        return items + items[-1:] * (self._batch_size - len(items))

    def _detect_objects(self, batch: list[_LoadedImage]) -> list[_DetectedImage]:
        detections_per_image = self._detector.detect_objects(self._pad_batch([image.detector_image for image in batch]))
        return [
            _DetectedImage(
                image, detections, image.source.task.list_unmatched_names([WHOLE_IMAGE_LABEL, *detections.labels])
            )
            for image, detections in zip(batch, detections_per_image[: len(batch)], strict=True)
        ]

    def _load_locator_if_needed(self, batch: list[_DetectedImage]) -> list[_DetectedImage]:
        """Return `batch`. This runs in the calling thread, where Ctrl-C can interrupt a download."""
        if self._locator is None and any(item.unmatched_names for item in batch):
            self._locator = NameLocator(self._device_name, thread_count=1)
        return batch

    def _encode_regions(self, batch: list[_DetectedImage]) -> list[_Result]:
        regions_per_image = list(map(self._list_regions, batch))
        boxes_per_image = [np.array([region.box for region in regions], np.float32) for regions in regions_per_image]
        features_per_image = self._encoder.encode_regions(
            self._pad_batch([item.image.encoder_image for item in batch]), self._pad_batch(boxes_per_image)
        )
        return [
            (item.image.key, _build_image_features(item.image.source, regions, boxes, features))
            for item, regions, boxes, features in zip(
                batch, regions_per_image, boxes_per_image, features_per_image[: len(batch)], strict=True
            )
        ]

    def _list_regions(self, item: _DetectedImage) -> list[_Region]:
        """Return the whole image, then the detections, the requested boxes, and the boxes of the located names."""
        source = item.image.source
        regions = [_Region(np.array(WHOLE_IMAGE_BOX), WHOLE_IMAGE_LABEL, RegionOrigin.DETECTED)]
        regions += [
            _Region(box, label, RegionOrigin.DETECTED)
            for box, label in zip(item.detections.boxes, item.detections.labels, strict=True)
        ]
        regions += [
            _Region(box, label, RegionOrigin.BOX)
            for box, label in zip(source.requested_boxes, source.requested_labels, strict=True)
        ]
        if item.unmatched_names:
            assert self._locator is not None
            boxes_per_name = self._locator.locate_names(source.image.pixels, item.unmatched_names)
            for name, boxes in zip(item.unmatched_names, boxes_per_name, strict=True):
                regions += [_Region(box, name, RegionOrigin.LOCATED) for box in boxes]
        return regions


def _build_image_features(
    source: ExtractionInput, regions: list[_Region], boxes: np.ndarray, features: np.ndarray
) -> ImageFeatures | RowError:
    image_id = source.task.image_id
    if len(regions) > MAX_REGIONS:
        return RowError(
            f"the control tables' boxes and names give image_id {image_id!r} {len(regions)} regions; "
            f"the maximum is {MAX_REGIONS}"
        )
    image_size = np.array(source.image.size)
    pixel_boxes = boxes * np.tile(image_size, 2).astype(np.float32)
    labels = [region.label for region in regions]
    origins = [region.origin for region in regions]
    return ImageFeatures(image_id, features, pixel_boxes, image_size, labels, origins)


def run_extraction_tasks(tasks: Mapping[int, ExtractionTask], device_name: str, total_count: int) -> Generator[_Result]:
    """Yield the key of each of `tasks` with its features or its error. Errors are not in order with features.

    `total_count` is for the progress bar, and includes the images that an earlier run extracted.
    """
    if not tasks:
        return
    with (
        create_progress_bar("extracting", "images", total_count, total_count - len(tasks)) as progress_bar,
        closing(_iterate_results(tasks, device_name)) as results,
    ):
        for result in results:
            yield result
            progress_bar.update()


def _iterate_results(tasks: Mapping[int, ExtractionTask], device_name: str) -> Generator[_Result]:
    load_errors: deque[_Result] = deque()
    with closing(_load_images(tasks, load_errors)) as images:
        # Unreadable images are pending in every run, and must not load the models.
        first_image = next(images, None)
        if first_image is not None:
            with closing(FeatureExtractor(device_name).extract_features(chain([first_image], images))) as results:
                for result in results:
                    while load_errors:
                        yield load_errors.popleft()
                    yield result
    yield from load_errors


def _load_images(tasks: Mapping[int, ExtractionTask], load_errors: deque[_Result]) -> Generator[_LoadedImage]:
    """Yield the readable images of `tasks` in order, and append the errors of the others to `load_errors`."""

    def load_image(key: int) -> _LoadedImage:
        source = tasks[key].load_input()
        pixels = source.image.pixels
        return _LoadedImage(
            key, source, resize_image(pixels, DETECTOR.input_side), resize_image(pixels, ENCODER.input_side)
        )

    thread_count = min(count_usable_cores(), _MAX_DECODE_THREAD_COUNT)
    with closing(map_in_threads(load_image, tasks, thread_count, _DECODE_PREFETCH_COUNT)) as results:
        for key, result in zip(tasks, results, strict=True):
            if isinstance(result, RowError):
                load_errors.append((key, result))
            else:
                yield result
