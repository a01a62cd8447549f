import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from compro_cli.errors import RowError
from compro_cli.extraction import images
from compro_cli.extraction.images import MemoryImage, read_image


@pytest.mark.parametrize(
    ("file_name", "image", "expected_rgb"),
    [
        ("grayscale.png", Image.new("L", (4, 2), 100), (100, 100, 100)),
        ("16-bit.png", Image.new("I;16", (4, 2), 100 * 257), (100, 100, 100)),
        ("float.tif", Image.new("F", (4, 2), 100 / 255), (100, 100, 100)),
        ("float-255.tif", Image.new("F", (4, 2), 100), (100, 100, 100)),
        ("32-bit.tif", Image.new("I", (4, 2), 100 * 257), (100, 100, 100)),
        ("32-bit-255.tif", Image.new("I", (4, 2), 100), (100, 100, 100)),
        ("transparent.png", Image.new("RGBA", (4, 2), (0, 0, 0, 0)), (255, 255, 255)),
        ("cmyk.tif", Image.new("CMYK", (4, 2), (0, 255, 255, 0)), (255, 0, 0)),
        ("rgb.heic", Image.new("RGB", (64, 64), (0, 0, 0)), (0, 0, 0)),
        ("rgb.webp", Image.new("RGB", (4, 2), (0, 0, 0)), (0, 0, 0)),
    ],
)
def test_read_image_converts_to_rgb(tmp_path, file_name, image, expected_rgb):
    image.save(tmp_path / file_name)
    assert read_image(tmp_path / file_name).pixels.getpixel((0, 0)) == expected_rgb


def test_read_image_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise.
    Image.new("RGB", (4000, 500)).save(tmp_path / "rotated.jpg", exif=exif)
    image = read_image(tmp_path / "rotated.jpg")
    assert image.size == (500, 4000)
    assert image.pixels.size == (500, 768)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [(".png", {}), (".tif", {}), (".tif", {"compression": "tiff_lzw"}), (".webp", {"lossless": True})],
)
def test_read_image_orients_pixels_and_size(tmp_path, suffix, options, mode, orientation):
    stored_image = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3) * 40).convert(mode)
    stored_image.getexif()[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"image{suffix}"
    stored_image.save(path, exif=stored_image.getexif(), **options)
    expected = ImageOps.exif_transpose(stored_image).convert("RGB")
    image = read_image(path)
    assert image.size == expected.size
    np.testing.assert_array_equal(image.pixels, expected)


def test_read_image_scales_finite_float_range(tmp_path):
    Image.fromarray(np.float32([[-2, -1, 3, np.nan, np.inf]])).save(tmp_path / "depth.tif")
    assert np.asarray(read_image(tmp_path / "depth.tif").pixels)[0, :, 0].tolist() == [0, 51, 255, 102, 102]


def test_read_image_ignores_mistyped_exif_tag(tmp_path):
    orientation_entry = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_resolution_entry = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + text_resolution_entry + bytes(4)
    Image.new("RGB", (4, 2)).save(tmp_path / "image.jpg", exif=exif)
    assert read_image(tmp_path / "image.jpg").size == (2, 4)


def test_read_image_ignores_blank_exif_and_long_text(tmp_path):
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", " " * 2_000_000, zip=True)
    Image.new("RGB", (4, 2)).save(tmp_path / "image.png", pnginfo=png_info)
    Image.new("RGB", (4, 2)).save(tmp_path / "image.webp", exif=bytes(32))
    assert [read_image(path).size for path in tmp_path.iterdir()] == [(4, 2), (4, 2)]


def test_read_image_limits_pixels_after_jpeg_reduction(tmp_path):
    size = (16320, 12240)  # 200 megapixels.
    Image.new("L", size).save(tmp_path / "image.jpg")
    assert read_image(tmp_path / "image.jpg").size == size
    (tmp_path / "image.pgm").write_text(f"P5 {size[0]} {size[1]} 255 ")
    with pytest.raises(RowError, match="16320 x 12240 pixels; the maximum is 180,000,000"):
        read_image(tmp_path / "image.pgm")


def test_large_images_are_decoded_in_one_thread(tmp_path, monkeypatch):
    thread_ids = set()

    def record_conversion(image):
        thread_ids.add(threading.get_ident())
        return image

    Image.new("RGB", (4, 2)).save(tmp_path / "image.png")
    monkeypatch.setattr(images, "_LARGE_IMAGE_PIXELS", 7)
    monkeypatch.setattr(images, "_convert_to_rgb", record_conversion)
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(read_image, [tmp_path / "image.png"] * 3))
    read_image(tmp_path / "image.png")
    assert len(thread_ids) == 1


def test_read_image_error_is_valid_utf8(tmp_path):
    with pytest.raises(RowError, match=r"caf\\xe9.jpg does not exist"):
        read_image(tmp_path / os.fsdecode(b"caf\xe9.jpg"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_memory_image_equals_its_file(tmp_path, mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (4, 6, 4), np.uint8))
    (noise.convert("L") if mode == "I;16" else noise).convert(mode).save(tmp_path / "image.png", exif=exif)
    with Image.open(tmp_path / "image.png") as image:
        actual = read_image(MemoryImage("image", image))
        expected = read_image(tmp_path / "image.png")
        assert (actual.size, actual.pixels.tobytes()) == (expected.size, expected.pixels.tobytes())
        assert (image.mode, image.size) == (mode, (6, 4))
