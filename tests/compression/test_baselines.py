"""The images of the controls."""

import pytest
import torch

from deepinv.compression.baselines import real_control
from deepinv.images.idx import read_idx
from deepinv.models import fashion
from tests.commands import (
    cpu_context,
    write_idx,
)


@pytest.mark.parametrize("overlap", [None, 0, 15])
def test_a_control_is_never_scored_on_its_own_images(idx_folder, overlap):
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    for name, values in (("images-idx3", images[:, 0]), ("labels-idx1", labels)):
        (path := idx_folder / f"train-{name}-ubyte.gz").unlink()
        if overlap is not None:
            write_idx(path, values[40 - overlap : 60].flip(0))
    scored = read_idx(idx_folder, "t10k")
    control = real_control(
        fashion.build("teacher"),
        cpu_context(),
        folder=None,
        eval_folder=idx_folder,
        eval_images=scored,
        count=None,
    )
    learned, unseen = (data.read(range(len(data.labels))) for data in vars(control).values())
    assert len(unseen) == (20 if overlap is None else 40 - overlap)
    assert torch.cdist(learned.flatten(1) / 255, unseen.flatten(1) / 255).min() > 1
