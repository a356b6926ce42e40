"""Write a classifier as a ``torch.export`` program, which runs without deepinv."""

from io import BytesIO

import torch

from deepinv.core.modules import portable
from deepinv.models.image_model import ImageModel


def export_program(model: ImageModel) -> bytes:
    """A float32 CPU program for any batch size, reloaded and checked against ``model``."""
    model = portable(model)
    images = torch.rand(3, *model.input_size, generator=torch.Generator().manual_seed(0))
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    buffer = BytesIO()  # PyTorch's own writer aborts the process on a full disk
    torch.export.save(torch.export.export(model, (images,), dynamic_shapes=shapes), buffer)
    reloaded = torch.export.load(BytesIO(buffer.getvalue())).module()
    for batch in (images, images[:1]):
        torch.testing.assert_close(reloaded(batch), model(batch), rtol=1e-4, atol=1e-4)
    return buffer.getvalue()
