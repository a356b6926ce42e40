"""Small images for an inspection, and the statistics that one plain pass over them gives."""

import json
from io import BytesIO

import numpy as np
import torch
from PIL import Image

import deepinv
from tests import kinds, reference

MODEL = ["model=custom", "model.factory=tests.kinds:build", *kinds.OVERRIDES, "precision=fp64"]
JOB = ["task=inspect", *MODEL, "task.batch_size=5"]


def pictures(count, seed, top=256):
    return np.random.default_rng(seed).integers(top, size=(count, 8, 12, 3), dtype=np.uint8)


def encoded(pixels):
    Image.fromarray(pixels).save(file := BytesIO(), "PNG")
    return file.getvalue()


def write(folder, images, prefix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(images):
        (folder / f"{prefix}{index:03d}.png").write_bytes(encoded(pixels))
    return folder


def normalised(images):
    return (torch.tensor(images).movedim(-1, 1).double() / 255 - 0.5) / 0.25


def check_moments(run, images):
    model = kinds.build().double().eval()
    expected, _ = reference.statistics(model, lambda _: model(normalised(images)))
    found = deepinv.load_statistics(run)
    reference.close({name: tuple(moments) for name, moments in found.items()}, expected)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
