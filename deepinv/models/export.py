"""Write a classifier as a ``torch.export`` program, which runs without deepinv."""

from io import BytesIO
from pathlib import Path

import torch

from deepinv.models.classifier import Classifier
from deepinv.runtime.modules import portable


def export_program(model: Classifier, path: Path, like: Classifier) -> None:
    """Save a float32 CPU program for any batch size, and check the file against ``like``."""
    model, like = (portable(one) for one in (model, like))
    images = torch.rand(3, *model.input_size, generator=torch.Generator().manual_seed(0))
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    buffer = BytesIO()  # PyTorch's own writer aborts the process on a full disk
    torch.export.save(torch.export.export(model, (images,), dynamic_shapes=shapes), buffer)
    path.write_bytes(buffer.getbuffer())
    reloaded = torch.export.load(path).module()
    for batch in (images, images[:1]):
        torch.testing.assert_close(reloaded(batch), like(batch), rtol=1e-4, atol=1e-4)
