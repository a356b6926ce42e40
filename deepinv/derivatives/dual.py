"""One forward pass with dual tensors, on one replica."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from deepinv.derivatives.mode import TrainableForwardMode, guard_stock_norms, leaves_of
from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, synchronize
from deepinv.distributed.group import ProcessGroup
from deepinv.execution.global_modes import dual_level, eager
from deepinv.modules.copies import named_weights, shadow
from deepinv.modules.copy_checks import refusing_stray_writes
from deepinv.torch_internals import pytree, sequence_number

Transform = Callable[[Callable[..., Any], Tensor], Any]
_SYNCHRONIZED = (nn.SyncBatchNorm, SyncBatchNorm)


class Transformed(nn.Module):
    """A model and its transform, which a shadow then points at the shadow's layers."""

    def __init__(self, model: nn.Module, transform: Transform | None) -> None:
        super().__init__()
        self.model = model
        vars(self)["transform"] = transform  # not as a child, even if it is a module

    def forward(self, x: Tensor) -> Any:
        transform: Any = self.transform
        return self.model(x) if transform is None else transform(self.model, x)


class DualPass(nn.Module):
    """Maps ``(x, tangent)`` to ``(output, output tangent)``, and lets no dual tensor out.

    It is a module, and parameter directions are its buffers, so that DataParallel can
    replicate it with both. With ``constant``, the model's parameters get no gradient.
    """

    def __init__(
        self,
        model: nn.Module,
        directions: dict[str, Tensor],
        transform: Transform | None,
        process_group: "ProcessGroup | None",
        sync: bool,
        constant: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.names = list(directions)
        for index, direction in enumerate(directions.values()):
            self.register_buffer(f"direction{index}", direction)
        self.options = (transform, process_group, sync, constant)

    def forward(self, x: Tensor, tangent: Tensor | None) -> tuple[Any, Any]:
        transform, process_group, sync, constant = self.options
        # A transform may differentiate by its x, even under no_grad.
        keeps_graph, is_differentiable = torch.is_grad_enabled(), transform is not None
        needs_leaf = is_differentiable and x.is_floating_point() and not x.requires_grad
        leaf = x = x.detach().clone().requires_grad_() if needs_leaf else x
        with (
            dual_level.hold(),
            eager.hold(),
            torch.set_grad_enabled(keeps_graph or is_differentiable),
        ):
            weights = named_weights(self.model)
            swaps = {id(one): one.detach() for one in weights.values() if constant}
            for index, name in enumerate(self.names):
                direction = getattr(self, f"direction{index}")
                swaps[id(weights[name])] = forward_ad.make_dual(weights[name], direction)
            model: nn.Module = Transformed(self.model, transform)
            guard: AbstractContextManager[None] = nullcontext()
            synced = [one for one in model.modules() if isinstance(one, _SYNCHRONIZED)]
            as_asked = sync and process_group is None
            if swaps or not all(as_asked and isinstance(one, SyncBatchNorm) for one in synced):
                model = shadow(model, swaps)
                guard = refusing_stray_writes(self.model, model.get_submodule("model"))
                for layer in model.modules():
                    if isinstance(layer, _SYNCHRONIZED):
                        group = layer.process_group or process_group
                        synchronize(layer, group, sync and getattr(layer, "sync", True))
            first_node = sequence_number()
            inputs = [x, tangent, *weights.values(), *self.buffers(recurse=False)]
            # Copies, because a model may overwrite its input.
            x = x.clone() if tangent is None else forward_ad.make_dual(x.clone(), tangent.clone())
            with guard, TrainableForwardMode(swaps):
                output = model.forward(x)
            values, tangents = _unpack(output, needs_tangent=tangent is not None and x.numel() > 0)
        if not keeps_graph or (needs_leaf and leaves_of((values, tangents)) <= {id(leaf)}):
            return pytree.tree_map_only(Tensor, Tensor.detach, (values, tangents))
        guard_stock_norms(values, tangents, inputs, first_node)
        return values, tangents


def _unpack(output: Any, needs_tangent: bool) -> tuple[Any, Any]:
    leaves, structure = pytree.tree_flatten(output)
    pairs = [forward_ad.unpack_dual(x) if isinstance(x, Tensor) else (x, None) for x in leaves]
    if not any(isinstance(x, Tensor) for x in leaves):
        raise TypeError(
            f"the output, a {type(output).__name__}, holds no tensor that a jvp can find. "
            "Select one, as in transform=lambda f, x: f(x).logits"
        )
    if needs_tangent and all(tangent is None for _, tangent in pairs):
        raise RuntimeError(
            "no tangent reached the output: the model or the transform detaches its input, "
            "leaves PyTorch, or runs in inference mode"
        )
    tangents = [
        torch.zeros_like(value) if tangent is None and isinstance(value, Tensor) else tangent
        for value, tangent in pairs
    ]
    values = [value for value, _ in pairs]
    return pytree.tree_unflatten(values, structure), pytree.tree_unflatten(tangents, structure)
