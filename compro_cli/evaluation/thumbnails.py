"""The WebP thumbnails that the report embeds."""

import io
from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from PIL import Image

from compro_cli.devices import count_usable_cores
from compro_cli.errors import RowError
from compro_cli.extraction.image_sets import ImageFile
from compro_cli.extraction.images import read_image
from compro_cli.parallel import map_in_threads
from compro_cli.progress import JobStats, create_progress_bar


@dataclass(frozen=True, slots=True)
class Thumbnail:
    image_id: str
    original_size: tuple[int, int]  # (width, height) in pixels.
    webp_base64: str


def generate_thumbnails(images: Mapping[str, ImageFile], stats: JobStats) -> Iterator[Thumbnail]:
    """Yield a thumbnail for each readable image of `images`, and record the others as errors in `stats`."""
    max_side = _choose_max_side(len(images))
    # As in ThreadPoolExecutor's default, the additional threads overlap file I/O with decoding.
    thread_count = min(32, count_usable_cores() + 4)

    def create_thumbnail(image_id: str) -> Thumbnail:
        image = read_image(images[image_id], max_side)
        scale = min(1, max_side / max(image.size))
        width, height = (max(1, round(side * scale)) for side in image.size)
        return Thumbnail(image_id, image.size, _encode_webp(image.pixels, (width, height)))

    with create_progress_bar("resizing", "images", len(images)) as progress_bar:
        for result in map_in_threads(create_thumbnail, images, thread_count, 2 * thread_count):
            if isinstance(result, RowError):
                stats.record_error(str(result))
            else:
                yield result
            progress_bar.update()


def _choose_max_side(image_count: int) -> int:
    """Return the longest side in pixels, which decreases with `image_count` to limit the size of the page."""
    if image_count <= 500:
        return 480
    return 320 if image_count <= 2500 else 224


def _encode_webp(pixels: Image.Image, size: tuple[int, int]) -> str:
    """Return `pixels`, resized to `size`, as base64-encoded WebP."""
    buffer = io.BytesIO()
    pixels.resize(size, Image.Resampling.BICUBIC).save(buffer, "WEBP", quality=60, method=1)
    return b64encode(buffer.getvalue()).decode()
