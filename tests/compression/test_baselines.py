"""The images of the controls."""

import pytest
import torch

from deepinv.compression.baselines import Baselines
from deepinv.execution.rng import RngKey
from deepinv.images.idx import read_idx
from deepinv.models import fashion
from tests import reference
from tests.commands import (
    composed,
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
    config = composed("controls=true", f"eval.data={idx_folder}")
    controls = Baselines.of(fashion.build("teacher"), config, cpu_context())
    count = len(controls.common.labels)
    assert (count, len(controls.eval_images.labels)) == (
        20 if overlap is None else 40 - overlap,
        40,
    )
    seen = controls.reruns["real"].sample(RngKey(0), slice(0, 500)).flatten(1)
    assert torch.cdist(seen, controls.common.read(range(count)).flatten(1) / 255).min() > 1


def teacher():
    return reference.trained(fashion.build("teacher").network)
