"""Decodes image files as a viewer shows them, in bounded memory."""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from compro_cli.errors import RowError
from compro_cli.extraction.image_sets import ImageFile
from compro_cli.storage.files import escape_undecodable_bytes

_DEFAULT_MAX_SIDE = 768  # In pixels: the largest input resolution of the models.
_MAX_STORED_PIXELS = 500_000_000
_MAX_DECODED_PIXELS = 180_000_000  # After a JPEG's reduction.
_LARGE_IMAGE_PIXELS = 16_000_000
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_TIFF_UNSIGNED_SAMPLES = (1,)

# Decodes every image of more than _LARGE_IMAGE_PIXELS. A lock would not bound the memory, because glibc retains freed
# blocks in each thread's own arena.
_large_image_executor = ThreadPoolExecutor(1)

register_heif_opener()
# Pillow has these settings only as globals. It refuses twice MAX_IMAGE_PIXELS, before a JPEG can be reduced.
Image.MAX_IMAGE_PIXELS = _MAX_STORED_PIXELS // 2
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")  # Malformed metadata.


@dataclass(frozen=True, slots=True)
class DecodedImage:
    pixels: Image.Image  # RGB and downscaled, with the EXIF orientation applied. The aspect ratio is not preserved.
    size: tuple[int, int]  # (width, height) after the EXIF orientation and before downscaling.


@dataclass(frozen=True, slots=True, eq=False)
class MemoryImage:
    """A caller's loaded PIL image, as an ImageFile. It is encoded each time it is opened, and is never modified."""

    name: str
    image: Image.Image

    def open(self, mode: Literal["rb"]) -> io.BytesIO:
        buffer = io.BytesIO()
        pixels = _convert_to_rgb(self.image).copy()  # `save` sets attributes, which other threads could read.
        _apply_orientation(pixels, _read_orientation(self.image)).save(buffer, "PPM")
        buffer.seek(0)
        return buffer

    def __str__(self) -> str:
        return self.name


def read_image(file: ImageFile, side: int = _DEFAULT_MAX_SIDE) -> DecodedImage:
    """Decode `file`, limiting its width and its height to `side` pixels each. Raise RowError if it is unreadable."""
    try:
        with file.open("rb") as stream, Image.open(stream) as image:
            return _decode_image(image, side)
    except Exception as error:  # Pillow's decoders raise many types, and none may end a job.
        raise create_read_error(file, error) from error


def create_read_error(file: ImageFile, cause: Exception) -> RowError:
    reason = f"cannot be read as an image: {str(cause) or type(cause).__name__}"
    if isinstance(cause, FileNotFoundError):
        reason = "does not exist"
    elif isinstance(cause, UnidentifiedImageError):  # Its message has the stream's address.
        reason = "cannot be read as an image: its format is unknown"
    return RowError(escape_undecodable_bytes(f"{file} {reason}"))


def _decode_image(image: Image.Image, side: int) -> DecodedImage:
    width, height = image.size
    image.draft(None, (side, side))  # A JPEG can be decoded directly at a reduced scale.
    decoded_pixel_count = image.width * image.height
    if decoded_pixel_count > _MAX_DECODED_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels; the maximum is {_MAX_DECODED_PIXELS:,}, so downscale it")
    # The decoder of a progressive JPEG buffers its coefficients at full resolution.
    buffered_pixel_count = width * height if image.info.get("progressive") else decoded_pixel_count
    if buffered_pixel_count > _LARGE_IMAGE_PIXELS:
        return _large_image_executor.submit(_load_pixels, image, (width, height), side).result()
    return _load_pixels(image, (width, height), side)


def _load_pixels(image: Image.Image, original_size: tuple[int, int], side: int) -> DecodedImage:
    """Load, downscale, orient and close `image`."""
    width, height = original_size
    with closing(image):
        image.load()
        # Pillow orients a TIFF or HEIF image itself, and has removed its tag by now.
        orientation = _read_orientation(image)
        target_size = (min(image.width, side), min(image.height, side))
        pixels = _convert_to_rgb(image).resize(target_size, Image.Resampling.BICUBIC, reducing_gap=2)
    size = (height, width) if orientation in _AXIS_SWAPPING_ORIENTATIONS else (width, height)
    return DecodedImage(_apply_orientation(pixels, orientation), size)


def _apply_orientation(pixels: Image.Image, orientation: int) -> Image.Image:
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails if any tag has an unexpected type.
    transpose = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return pixels if transpose is None else pixels.transpose(transpose)


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Like a viewer, ignore malformed metadata.
        return 1


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` to 8-bit RGB, compositing any transparency onto white."""
    # Pillow would clip these modes' values to 255.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = _scale_to_8_bits(image)
    if not image.has_transparency_data:
        return _convert_mode(image, "RGB")
    foreground = _convert_mode(image, "RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=foreground)
    return background


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` would copy the image.


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a 32-bit grayscale `image`, whose format defines no white level, by the range that its values use."""
    samples = np.asarray(image)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        sample_format = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, _TIFF_UNSIGNED_SAMPLES)
        if sample_format == _TIFF_UNSIGNED_SAMPLES:
            samples = samples.view(np.uint32)  # Pillow reads them as signed.
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    black_level = min(float(values.min()), 0)
    max_value = max(float(values.max()), 1)
    white_level = next((level for level in (255, 65535) if level / 4 < max_value <= level), max_value)
    values -= black_level
    values *= 255 / (white_level - black_level)
    return Image.fromarray(values.round(out=values).astype(np.uint8))
