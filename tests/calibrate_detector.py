"""Measures the activation ranges of the detector's backbone, which its int8 graph needs.

python -m tests.calibrate_detector IMAGES
"""

import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors.numpy
import typer

from compro_cli.assets import DETECTOR_RANGES
from compro_cli.devices import CPU
from compro_cli.engine.session import Session
from compro_cli.extraction.config import DETECTOR, GraphTensor
from compro_cli.extraction.graphs.layers import LayerBuilder
from compro_cli.extraction.graphs.resnet import FloatResNet
from compro_cli.extraction.image_sets import find_images
from compro_cli.extraction.images import read_image
from compro_cli.extraction.pixels import stack_pixels
from compro_cli.formats.manifests import Precision
from compro_cli.models.pretrained import WEIGHTS_FILE, download_model


def main(images: Path, image_count: int = 64):
    builder = LayerBuilder(download_model(DETECTOR.model_id, DETECTOR.revision) / WEIGHTS_FILE, Precision.FP32)
    backbone = FloatResNet(builder)
    backbone.encode_pixels()
    for name, activation in backbone.activations.items():
        builder.add_float_output(name, activation)
    ranges = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        builder.save_graph(Path(directory, "backbone.onnx"))
        session = Session(Path(directory, "backbone.onnx"), CPU)
        for path in islice(find_images(images).values(), image_count):
            inputs = {GraphTensor.PIXELS: stack_pixels([read_image(path).pixels], DETECTOR.input_side)}
            for name, value in session.run_graph(inputs, dict.fromkeys(session.output_names, CPU)).items():
                ranges[name].append([min(value.numpy().min(), 0), value.numpy().max()])
    # The median clips rare outliers, which leaves more quantization levels for the other values.
    medians = {name: np.median(values, axis=0).astype(np.float32) for name, values in ranges.items()}
    safetensors.numpy.save_file(medians, DETECTOR_RANGES)


if __name__ == "__main__":
    typer.run(main)
