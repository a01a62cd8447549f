"""The pixel input of the extraction models."""

from collections.abc import Sequence

import numpy as np
from PIL import Image


def resize_image(image: Image.Image, side: int) -> Image.Image:
    """Return `image` with a width and a height of `side` pixels."""
    return image if image.size == (side, side) else image.resize((side, side), Image.Resampling.BICUBIC)


def stack_pixels(images: Sequence[Image.Image], side: int) -> np.ndarray:
    """Resize the RGB `images`, and return them as a uint8 array of shape (image_count, side, side, 3)."""
    return np.stack([np.asarray(resize_image(image, side)) for image in images])
