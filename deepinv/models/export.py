"""Write a classifier as a ``torch.export`` program, which runs without deepinv."""

import copy
from pathlib import Path

import torch

from deepinv.models.classifier import Classifier


def export_program(model: Classifier, path: Path) -> None:
    """Save a float32 CPU program for any batch size, and check the file against ``model``."""
    model = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    images = torch.rand(3, *model.input_size, generator=torch.Generator().manual_seed(0))
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(model, (images,), dynamic_shapes=shapes), path)
    reloaded = torch.export.load(path).module()
    for batch in (images, images[:1]):
        torch.testing.assert_close(reloaded(batch), model(batch), rtol=1e-4, atol=1e-4)
