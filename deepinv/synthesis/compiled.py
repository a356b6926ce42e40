"""The teacher and its moments as one compiled graph, which the recorder's hooks cannot be in."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.errors import first_line, warn
from deepinv.modules.copies import shadow
from deepinv.modules.outputs import all_values
from deepinv.statistics.hooks import Hook
from deepinv.statistics.layers import Layer, as_written
from deepinv.statistics.moments import Moments, primitive_moments
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.torch_internals import post_hook_table, pre_hook_table, recompile_limit, replace_tables

Calls = list[tuple[int, Moments]]

_MAX_GRAPHS = 64  # one for each size of image and of batch


def _measuring(teacher: nn.Module, layers: list[Layer]) -> Callable[[Tensor], tuple[Tensor, Calls]]:
    """Maps images to logits, and to the index and moments of each layer that ran."""
    if custom := [layer.name for layer in layers if layer.is_custom]:
        raise ValueError(f"layer {custom[0]!r} has a forward of its own, which hooks must watch")
    twin, calls = shadow(teacher, {}), Calls()
    twins = dict(zip(teacher.modules(), twin.modules(), strict=True))

    def measured(index: int, forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = layers[index]
        value = forward(x, *args, **kwargs) if layer.at == "output" else x
        calls.append((index, primitive_moments(layer.channels_first(value), layer.per_sample)))
        return value if layer.at == "output" else forward(x, *args, **kwargs)

    def without_recorders(hooks: dict[int, Any]) -> dict[int, Any]:
        return OrderedDict((key, hook) for key, hook in hooks.items() if type(hook) is not Hook)

    for index, layer in enumerate(layers):
        module = twins[layer.module]
        before = without_recorders(pre_hook_table(module))
        after = without_recorders(post_hook_table(module))
        replace_tables(module, forward_pre_hooks=before, forward_hooks=after)
        # A hook would miss a call of layer.forward(x).
        module.forward = partial(measured, index, partial(as_written(type(module).forward), module))

    def run(images: Tensor) -> tuple[Tensor, Calls]:
        calls.clear()
        return twin(images), list(calls)

    return run


class CompiledTeacher(nn.Module):
    """Stands in for ``teacher`` in the recordings of ``statistics``, until compiling fails."""

    def __init__(
        self,
        teacher: nn.Module,
        statistics: FeatureStatistics,
        cuda_graphs: bool,
    ) -> None:
        super().__init__()
        self.teacher, self._statistics = teacher, statistics
        self._cuda_graphs = cuda_graphs
        self._graph: Any = None
        self._tried: set[torch.Size] = set()
        self.failed = False

    def _run(self, images: Tensor) -> tuple[Tensor, Calls]:
        if self._graph is None:
            run = _measuring(self.teacher, self._statistics.layers())
            # A model that draws must draw as it does in the uncompiled pass over micro-batches.
            options: Any = {"fallback_random": True, "triton.cudagraphs": self._cuda_graphs}
            self._graph = torch.compile(run, fullgraph=True, dynamic=False, options=options)
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("default"), recompile_limit(_MAX_GRAPHS):
            return self._graph(images)

    def _try(self, images: Tensor) -> None:
        """The backward pass is compiled when it first runs, which must not be in a real step."""
        self._tried.add(images.shape)
        try:
            with torch.random.fork_rng([images.device] if images.is_cuda else []):
                leaf = images.detach().requires_grad_()
                logits, calls = self._run(leaf)
                total = all_values(logits).sum()
                for _, moments in calls:
                    total = total + (moments.mean + moments.var).sum()
                torch.autograd.grad(total, leaf)
        except Exception as error:  # a user's model, or the machine's compiler, may fail anyhow
            self.failed = True
            cause = first_line(error)
            warn(f"torch.compile failed, so the model runs as it is: {cause}")

    def forward(self, images: Tensor) -> Tensor:
        router = self._statistics._router
        layers = router.open[-1].layers if router.open else []
        is_step = bool(layers) and torch.is_grad_enabled() and images.requires_grad
        if is_step and not self.failed and images.shape not in self._tried:
            self._try(images)
        if self.failed or not is_step:
            return self.teacher(images)
        logits, calls = self._run(images)
        for index, (count, mean, var) in calls:
            # Copies, since a CUDA graph overwrites its outputs, and these are logged later.
            moments = Moments(count, mean.clone(), var.clone())
            router.route(layers[index], layers[index].module, images, moments)
        return logits
