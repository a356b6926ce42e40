"""Write a model as a ``torch.export`` program, which runs without deepinv, and read one."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from io import BytesIO, StringIO
from typing import Any

import torch

from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.reading import Outputs
from deepinv.models.program_check import checked_program
from deepinv.models.trial_images import white_noise
from deepinv.modules.copies import portable


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """Hide the exporters' advice and partial graphs, which are meant for developers."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def load_program(file: bytes, *, is_trusted: bool) -> Any:
    """The program in a ``.pt2`` file. Only one that ``is_trusted`` may be able to run code."""
    if not is_trusted:
        file = checked_program(file)
    with quiet_exporter():
        if b"quantized_decomposed" in file:  # operators that exist only after this import
            import_module("torch.ao.quantization.quantize_fx")
        return torch.export.load(BytesIO(file))


def export_program(model: ImageModel) -> bytes:
    """A float32 CPU program for any batch size, reloaded and checked against ``model``."""
    model = portable(model.returning(Outputs.as_plain))
    images = white_noise(3, model.input_size)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    buffer = BytesIO()  # PyTorch's own writer aborts the process on a full disk
    with quiet_exporter():
        program = torch.export.export(model, (images,), dynamic_shapes=shapes)
        for part in program.graph_module.modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # the user's paths and source lines
        torch.export.save(program, buffer)
    reloaded = torch.export.load(BytesIO(buffer.getvalue())).module()
    for batch in (images, images[:1]):
        torch.testing.assert_close(reloaded(batch), model(batch), rtol=1e-4, atol=1e-4)
    return buffer.getvalue()
