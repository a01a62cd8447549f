"""Small image files, and a stub extractor that gives them the demo's features, for tests of inputs and outputs."""

import io
import tarfile
from dataclasses import replace

from PIL import Image

from compro_cli.errors import RowError
from compro_cli.extraction import cache
from compro_cli.jobs import extract


def install_stub_extractor(monkeypatch, cache_directory, demo_images):
    """Give each image the features of the demo image whose index is its red value."""

    def run_extraction_tasks(tasks, device_name, total_count):
        for key, task in tasks.items():
            try:
                red, _, _ = task.load_input().image.pixels.getpixel((0, 0))
                yield key, replace(list(demo_images.values())[red], image_id=task.image_id)
            except RowError as error:
                yield key, error

    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    monkeypatch.setattr(cache, "run_extraction_tasks", run_extraction_tasks)
    monkeypatch.setattr(extract, "run_extraction_tasks", run_extraction_tasks)


def create_image(red):
    return Image.new("RGB", (8, 8), (red, 0, 0))


def encode_image(red):
    buffer = io.BytesIO()
    create_image(red).save(buffer, "PNG")
    return buffer.getvalue()


def write_images(directory, *file_names):
    """Write one image for each of `file_names`, whose red value is its index. Return their paths."""
    paths = [directory / file_name for file_name in file_names]
    for red, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_image(red))
    return paths


def write_tar(path, content_by_name):
    with tarfile.open(path, "w") as archive:
        for name, content in content_by_name.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path
