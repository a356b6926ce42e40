"""Quantize a float .tflite with Google's ai-edge-quantizer, for compare_litert.py.

    PYTHON benchmarks/google_quantizer.py FLOAT.tflite IMAGES.npy INT8.tflite

PYTHON is that of an environment with ai-edge-quantizer. The recipe is its static 8-bit one.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_quantizer import quantizer, recipe  # type: ignore[import-not-found]


def main() -> None:
    source, images, result = sys.argv[1:]
    tool = quantizer.Quantizer(source, recipe.static_wi8_ai8())
    samples = [{"images": image[None]} for image in np.load(images)]
    statistics = tool.calibrate({"serving_default": samples})
    Path(result).write_bytes(tool.quantize(statistics).quantized_model)


if __name__ == "__main__":
    main()
