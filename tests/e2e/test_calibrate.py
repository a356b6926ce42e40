"""``task=calibrate``, and the toolchains that it feeds."""

import numpy as np
import pytest
from PIL import Image

from tests.commands import summary, train
from tests.reference import close
from tests.vendor import vendor_file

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


@pytest.mark.parametrize(
    ("nhwc", "given", "shape"),
    [(True, [], (8, 12, 3)), (False, [], (3, 8, 12)), (True, ["task.layout=nchw"], (3, 8, 12))],
)
def test_the_array_has_the_layout_of_an_onnx_file_unless_one_is_given(tmp_path, nhwc, given, shape):
    pytest.importorskip("onnx2torch")
    model = ["model=onnx", f"model.weights={vendor_file(tmp_path, 13, nhwc=nhwc, folded=True)}"]
    train(tmp_path / "run", *CALIBRATE[:-1], *model, "model.mean=[0]", "model.std=[1]", *given)
    assert np.load(tmp_path / "run/calibration.npy").shape == (7, *shape)
    assert summary(tmp_path / "run")["layout"] == ("nhwc" if shape[2] == 3 else "nchw")
