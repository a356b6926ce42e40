"""``task=calibrate``, and the toolchains that it feeds."""

import numpy as np
from PIL import Image

from tests.commands import train
from tests.reference import close

MODEL = ["model=custom", "model.factory=tests.kinds:build", "model.input_size=[3,8,12]"]
MODEL += [
    "model.mean=[100,120,140]",
    "model.std=[60]",
    "model.scale=255",
    "model.channel_order=bgr",
]
CALIBRATE = [
    "task=calibrate",
    "task.images=7",
    "task.batch_size=4",
    "task.steps=3",
    "precision=fp64",
]


def test_the_array_is_the_listed_files_as_the_network_takes_them(ranks, tmp_path):
    train(tmp_path / "one", *CALIBRATE, *MODEL)
    ranks.run(train, tmp_path / "three", *CALIBRATE, *MODEL, "task.layout=NHWC")
    names = (tmp_path / "one/calibration.txt").read_text().splitlines()
    pixels = np.stack([np.asarray(Image.open(tmp_path / "one" / name)) for name in names])
    expected = (pixels[..., ::-1] - np.array([100, 120, 140])) / 60
    nchw, nhwc = (np.load(tmp_path / run / "calibration.npy") for run in ("one", "three"))
    assert (nchw.dtype, nchw.shape) == (np.float32, (7, 3, 8, 12))
    close(nhwc, expected, 1e-5)
    close(nchw, expected.transpose(0, 3, 1, 2), 1e-5)
