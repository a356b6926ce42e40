"""A network together with what is needed to feed it and to read its answer."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from deepinv.models.outputs.kind import OutputKind
from deepinv.models.outputs.reading import Outputs
from deepinv.models.sources.preprocessing import Framing
from deepinv.modules.copies import shallow_copy

_Self = TypeVar("_Self", bound="ModelBase")


class Body(nn.Module):
    """The part of a user's model that ends in float tensors with a row for each image.

    The model may go on with a *tail* that selects, sorts, rounds or transposes them.
    """

    @property
    def has_tail(self) -> bool:
        raise NotImplementedError

    def whole(self, images: Tensor) -> Any:
        """What the model returns after its tail."""
        raise NotImplementedError


class ModelBase(nn.Module):
    """Maps RGB images in [0, 1], NCHW, to a network's main output, as logits if it has classes."""

    def __init__(self, outputs: Outputs) -> None:
        super().__init__()
        self.outputs = outputs
        self._finish: Callable[[Outputs, Any], Any] = Outputs.read

    @property
    def kind(self) -> OutputKind:
        return self.outputs.kind

    def run(self, images: Tensor) -> Any:
        """The network's own output."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Any:
        return self._finish(self.outputs, self.run(images))

    def returning(self: _Self, finish: Callable[[Outputs, Any], Any]) -> _Self:
        """The same layers, with their output passed through another method of ``Outputs``."""
        twin = cast(_Self, shallow_copy(self))
        twin._finish = finish
        return twin

    def for_user(self) -> nn.Module:
        """Returns what the original returned. Only a quantized model keeps the original's tail."""
        return self.returning(Outputs.as_original)

    def for_job(self: _Self) -> _Self:
        return self.returning(Outputs.read)

    def with_all_outputs(self: _Self) -> _Self:
        """Returns the main output and a dict of the others, which a compression must keep too."""
        return self.returning(Outputs.read_all)


class ImageModel(ModelBase):
    """A PyTorch ``network`` with its normalisation.

    ``mean`` and ``std`` are of images in [0, 1], whatever the network takes. ``framing`` fits
    photographs to it. A kind without classes has one nameless class, to label images with.
    """

    mean: Tensor
    std: Tensor
    masked_classes: Sequence[int] = ()  # those that no image can get

    def __init__(
        self,
        network: nn.Module,
        input_size: tuple[int, int, int],
        mean: Sequence[float],
        std: Sequence[float],
        classes: Sequence[str],
        framing: Framing | None = None,
        *,
        is_bgr: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(Outputs())
        self.network = network
        self.input_size = input_size
        self.classes = tuple(classes)
        self.framing = framing or Framing()
        self.is_bgr = is_bgr
        self.name = name or type(network).__name__
        self.is_kind_given = False
        self.output_names = self.classes  # of classes, or of what a detector or recogniser finds
        self.wordnet_ids: Sequence[str] = ()  # of the classes, if the user gave them
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    @property
    def unmasked_classes(self) -> list[int]:
        return sorted(set(range(len(self.classes))) - set(self.masked_classes))

    @property
    def spread(self) -> Tensor:
        """The spread of its training images: ``std``, unless that only undoes a scale of 255."""
        return torch.where(self.std < 0.02, 0.25, self.std)

    @property
    def input_range_text(self) -> str:
        """The values that its network is fed, in words such as ``RGB from -2.12 to 2.64``."""
        black, white = (0 - self.mean) / self.std, (1 - self.mean) / self.std
        names = {1: "grey", 3: "BGR" if self.is_bgr else "RGB"}
        channels = names.get(self.input_size[0], f"{self.input_size[0]} channels")
        return f"{channels} from {float(black.min()):.3g} to {float(white.max()):.3g}"

    @property
    def no_gradient(self) -> str | None:
        """Why the network has no gradient, if it is an ONNX file that has none."""
        return getattr(self.network, "no_gradient", None)

    @property
    def has_tail(self) -> bool:
        return isinstance(self.network, Body) and self.network.has_tail

    def with_tail(self) -> nn.Module:
        """Returns what the user's model does, also if a job sees only its body."""
        return _Whole(self) if self.has_tail else self.for_user()

    def measured(self) -> nn.Module:
        """The module whose layers hold the statistics that synthesis matches."""
        return self.network

    def tensors(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def normalise(self, images: Tensor) -> Tensor:
        """``images`` as the network takes them."""
        x = (images - self.mean) / self.std
        return x.flip(1) if self.is_bgr else x

    def run(self, images: Tensor) -> Any:
        return self.network(self.normalise(images))


class _Whole(nn.Module):
    def __init__(self, model: ImageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return cast(Body, self.model.network).whole(self.model.normalise(images))
