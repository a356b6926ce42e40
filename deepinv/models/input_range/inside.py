"""Look inside a network: at its first BatchNorm, and at the outputs of its learned layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from deepinv.errors import first_line
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.statistics.layers import Layer, has_running_statistics, running_statistics
from deepinv.torch_internals import ConvBase


class TrialFailed(Exception):
    """The network, or a part of it, fails on a trial input. So it gives no evidence."""


@contextmanager
def as_trial() -> Iterator[None]:
    """For code that runs the user's network, or takes it apart, and so may raise anything."""
    try:
        yield
    except Exception as error:
        if is_hardware_error(error) or isinstance(error, TrialFailed):
            raise
        raise TrialFailed(f"{type(error).__name__}: {first_line(error)}") from error


class Stem(NamedTuple):
    """A network up to its first BatchNorm, and that layer's running moments.

    Attributes:
        run: From the network's inputs to the layer's, as (N, C, ...).
        initial_share: The most that the initial 0 and 1 can still weigh in the running moments.
            Every running variance holds that share of 1, so the network's smallest bounds it.
    """

    run: Callable[[Tensor], Tensor]
    mean: Tensor
    var: Tensor
    initial_share: float


class Inside(Protocol):
    """Both methods take NCHW inputs on the CPU, with the values that the network is fed.

    They raise ``TrialFailed`` if the network does not take them, and so does the stem's ``run``.
    """

    def stem(self, example: Tensor) -> Stem | None:
        """``None`` if the network has no BatchNorm with running statistics."""

    def layer_outputs(self, image: Tensor) -> list[Tensor]:
        """Of its convolutions and linear layers, in the order in which they run, for one image."""


class _Reached(Exception):
    """Ends a forward pass at the first BatchNorm."""


class ModuleInside:
    """``network`` is in evaluation mode, and ``place`` moves an input to its device and type."""

    def __init__(self, network: nn.Module, place: Callable[[Tensor], Tensor]) -> None:
        self._network, self._place = network, place
        self._norms = [layer for layer in network.modules() if has_running_statistics(layer)]

    def _first_norm_call(self, x: Tensor) -> list[tuple[nn.Module, Tensor]]:
        """The first BatchNorm that runs, with its input. The list is empty if none does."""
        calls = []

        def stop(norm: nn.Module, inputs: Any) -> None:
            calls.append((norm, Layer("", norm).channels_first(inputs[0])))
            raise _Reached

        with ExitStack() as hooks, suppress(_Reached):
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(stop))
            self._network(self._place(x).clone())  # a network may normalise its input in place
        return calls

    def _initial_share(self, norm: Any) -> float:
        batches = int(getattr(norm, "num_batches_tracked", None) or 0)  # a checkpoint leaves it 0
        momentum = getattr(norm, "momentum", None)
        if batches > 0 and momentum is not None:
            return (1 - momentum) ** batches
        return min(float(running_statistics(layer)[1].min()) for layer in self._norms)

    @as_trial()
    def _run_stem(self, x: Tensor) -> Tensor:
        _, norm_input = self._first_norm_call(x)[0]
        return norm_input

    @as_trial()
    def stem(self, example: Tensor) -> Stem | None:
        calls = self._first_norm_call(example) if self._norms else []
        if not calls:
            return None
        norm, _ = calls[0]
        mean, var = running_statistics(norm).cpu()
        return Stem(self._run_stem, mean, var, self._initial_share(norm))

    @as_trial()
    def layer_outputs(self, image: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []

        def keep(_: nn.Module, __: Any, output: Tensor) -> None:
            outputs.append(output.to("cpu", torch.float32, copy=True))

        with ExitStack() as hooks:
            for layer in self._network.modules():
                if isinstance(layer, ConvBase | nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(keep))
            self._network(self._place(image).clone())
        return outputs
