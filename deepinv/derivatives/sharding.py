"""Forward mode through a model that ``fully_shard`` (FSDP2) has sharded.

FSDP gathers a block's weights when a gradient reaches its outputs, and frees them when one reaches
its inputs. It knows nothing of tangents, so its hooks are shown each as a tensor of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd import forward_ad

from deepinv.modules.copies import named_layers, named_weights
from deepinv.torch_internals import (
    parameter_table,
    post_hook_table,
    pre_hook_table,
    pytree,
    replace_tables,
    sharding_hooks,
)


def is_sharded(model: nn.Module) -> bool:
    return any(sharding_hooks(pre_hook_table(layer)) for layer in model.modules())


def refuse_sharded(model: nn.Module, what: str) -> None:
    if is_sharded(model) or any(hasattr(x, "placements") for x in named_weights(model).values()):
        raise ValueError(
            f"{what} needs whole parameters, and this model's are sharded. Pass a copy without "
            "fully_shard. A jvp in input space, and jvp_penalty, work on the sharded model"
        )


def share_parameters(model: nn.Module, twin: nn.Module) -> None:
    """Let a shadow see the weights that FSDP puts into ``model`` as it runs."""
    for (_, layer), (_, copy) in zip(named_layers(model), named_layers(twin), strict=True):
        replace_tables(copy, parameters=parameter_table(layer))


class _Split(NamedTuple):
    value: Tensor
    tangent: Tensor


def _split(x: Tensor) -> Tensor | _Split:
    value, tangent = forward_ad.unpack_dual(x)
    return x if tangent is None else _Split(value.clone(), tangent.clone())


def _on_plain_tensors(hook: Callable[..., Any], module: nn.Module, *args: Any) -> Any:
    """Copies go in and out, since writing to a view would drop the hook that FSDP puts on it."""

    def is_split(x: Any) -> bool:
        return isinstance(x, _Split)

    def join(x: Any) -> Any:
        return forward_ad.make_dual(x.value.clone(), x.tangent.clone()) if is_split(x) else x

    result = hook(module, *pytree.tree_map_only(Tensor, _split, args))
    return pytree.tree_map(join, result, is_leaf=is_split)


@contextmanager
def splitting_tangents(model: nn.Module) -> Iterator[None]:
    tables = [get(layer) for layer in model.modules() for get in (pre_hook_table, post_hook_table)]
    originals = [(table, sharding_hooks(table)) for table in tables]
    try:
        for table, hooks in originals:
            table.update({key: partial(_on_plain_tensors, hook) for key, hook in hooks.items()})
        yield
    finally:
        for table, hooks in originals:
            table.update(hooks)
