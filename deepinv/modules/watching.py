"""Temporary hooks that see the inputs and outputs of some layers, and may replace the outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# Takes a layer's name, input and output. It may return an output for the model to go on with.
Watcher = Callable[[str, Tensor, Tensor], Tensor | None]

_PRODUCTS = (
    F.linear,
    F.conv1d,
    F.conv2d,
    F.conv3d,
    F.conv_transpose1d,
    F.conv_transpose2d,
    F.conv_transpose3d,
)


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()))


@contextmanager
def watching(layers: Mapping[str, nn.Module], watcher: Watcher) -> Iterator[None]:
    """Call ``watcher`` after each call of one of the ``layers``."""

    def hook(
        name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor | None:
        return watcher(name, _first_argument(args, kwargs), output)

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def has_custom_forward(layer: nn.Module) -> bool:
    """Whether ``layer`` runs other code than that of PyTorch's own class."""
    return not layer.forward.__module__.startswith("torch.nn.")


class _ProductInterceptor(TorchFunctionMode):
    """Passes each convolution or matrix product with ``weight`` through ``on_product``."""

    def __init__(self, weight: Tensor, on_product: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._weight = weight
        self._on_product = on_product
        self.has_found_product = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if func not in _PRODUCTS:
            return output
        arguments = dict(zip(("input", "weight"), args, strict=False)) | kwargs
        if arguments["weight"] is not self._weight:
            return output
        self.has_found_product = True
        return self._on_product(arguments["input"], output)


@contextmanager
def _watching_inside(name: str, layer: Any, watcher: Watcher) -> Iterator[None]:
    """Watch the product within a custom ``forward``, or the whole call if no product is found."""
    forward = layer.forward
    is_set_on_instance = "forward" in vars(layer)

    def watched_forward(*args: Any, **kwargs: Any) -> Any:
        layer_input = _first_argument(args, kwargs)

        def on_product(x: Tensor, output: Tensor) -> Tensor:
            if getattr(layer, "padding_mode", "zeros") != "zeros":
                x = layer_input  # PyTorch applies these modes before the product
            replacement = watcher(name, x, output)
            return output if replacement is None else replacement

        interceptor = _ProductInterceptor(layer.weight, on_product)
        with interceptor:
            output = forward(*args, **kwargs)
        return output if interceptor.has_found_product else on_product(layer_input, output)

    layer.forward = watched_forward
    try:
        yield
    finally:
        if is_set_on_instance:
            layer.forward = forward
        else:
            del layer.forward


@contextmanager
def watching_products(layers: Mapping[str, nn.Module], watcher: Watcher) -> Iterator[None]:
    """Call ``watcher`` at the product of each convolution or linear layer with its weight.

    A subclass may do more in its ``forward``. Detectron2's ``Conv2d`` goes on to normalise and
    activate, and timm's ``Conv2dSame`` pads first. The watcher sees the product alone.
    """
    with ExitStack() as stack:
        for name, layer in layers.items():
            if has_custom_forward(layer):
                stack.enter_context(_watching_inside(name, layer, watcher))
            else:
                stack.enter_context(watching({name: layer}, watcher))
        yield
