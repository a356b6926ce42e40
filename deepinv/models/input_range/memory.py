"""Read what a network's first BatchNorm remembers. A job does that once, for all its uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from deepinv.execution.context import Context
from deepinv.execution.precision import exact_fp32
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.conventions import Convention
from deepinv.models.input_range.inside import Inside, ModuleInside, TrialFailed
from deepinv.models.input_range.remembered import NoClosedForm, Remembered, remembered_inputs
from deepinv.modules.copies import frozen


@contextmanager
def looking_inside(network: nn.Module, context: Context) -> Iterator[Inside]:
    inside_file = getattr(network, "inside_file", None)  # only an ONNX file has one
    with frozen(context.place(network)), torch.no_grad(), exact_fp32():
        if inside_file is None:
            yield ModuleInside(network, context.precision.place)
        else:
            yield inside_file()


class Memory(NamedTuple):
    """What a network remembers of its training ``inputs``, if anything.

    Attributes:
        has_affine_stem: Whether it has a first BatchNorm that gets an affine map of the image.
        failure: Why it could not be read, if the network fails on a trial input.
    """

    inputs: Remembered | None = None
    has_affine_stem: bool = False
    failure: str | None = None

    @classmethod
    def of_network(
        cls, network: nn.Module, size: Sequence[int], tried: Convention, context: Context
    ) -> "Memory":
        """The trial inputs lie in the range of the ``tried`` convention."""
        low, high = (tried.value_of(brightness).expand(size[0]) for brightness in (0, 1))
        try:
            with looking_inside(network, context) as inside:
                return cls(remembered_inputs(inside, size, low, high), has_affine_stem=True)
        except NoClosedForm:
            return cls()
        except TrialFailed as error:
            return cls(failure=str(error))

    @classmethod
    def of(cls, model: ImageModel, context: Context) -> "Memory":
        return cls.of_network(model.network, model.input_size, Convention.of(model), context)
