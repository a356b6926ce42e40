"""The exact gradient of a whole batch's statistics, from parts that run one at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deepinv.distributed.group import Group
from deepinv.modules.copies import named_layers
from deepinv.statistics.layers import device_of
from deepinv.statistics.recording import Recording, ReplicaKey
from deepinv.statistics.reduction import Labels, Local, Reduction, label_list, with_graph
from deepinv.statistics.tables import Table
from deepinv.torch_internals import BatchNormBase

if TYPE_CHECKING:
    from deepinv.statistics.recorder import FeatureStatistics


class MicroBatches:
    """A batch in parts, which takes two passes because the loss couples all samples.

    The first measures every part without a graph, and holds the moments as leaves, which the
    loss's backward pass fills with gradients. The second pulls those back through each part.
    """

    def __init__(
        self,
        stats: "FeatureStatistics",
        run: Callable[[Any], Any],
        parts: Sequence[Any],
        labels: Sequence[Labels] | None,
    ) -> None:
        for name, layer in named_layers(stats._model):
            if isinstance(layer, BatchNormBase) and layer.training:
                raise ValueError(
                    f"BatchNorm layer {name!r} is in train mode, where it would normalise each "
                    "micro-batch by itself. Call model.eval()"
                )
        if labels is not None and len(labels) != len(parts):
            raise ValueError(f"labels must be split as the batch is, into {len(parts)} parts")
        self._stats, self._run, self._parts = stats, run, parts
        self._labels = [[] for _ in parts] if labels is None else list(map(label_list, labels))
        device = device_of(stats._model)
        self._gpus = getattr(stats._model, "device_ids", None) or [device]
        self._gpus = self._gpus if device.type == "cuda" else []
        self._random_states, surveys = [], []
        for part in parts:
            gpus = [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
            self._random_states.append([torch.get_rng_state(), *gpus])
            with stats, torch.no_grad():
                run(part)
            surveys.append(self._alone(stats._recording()))
        with with_graph():
            self._merge(surveys, has_labels=labels is not None)

    def _alone(self, recording: Recording) -> Reduction:
        return Reduction(recording, recording.objective, Group())

    def _merge(self, surveys: list[Reduction], has_labels: bool) -> None:
        stats = self._stats
        if not surveys:
            with stats:
                pass
        self._whole, reduction = stats._recording(), stats._reduction()
        reduction.has_run = any(survey.has_run for survey in surveys)
        labels = [label for some in self._labels for label in some]
        self._classes = reduction.classes(labels) if has_labels else None
        self._leaves = []
        for survey, some in zip(surveys, self._labels, strict=True):
            table, samples = survey.local(some, self._classes)
            mean, var = (column.detach().requires_grad_() for column in table[1:])
            self._leaves.append(Local(Table(table.count, mean, var), samples))
        local = reduction.pool(self._leaves) if surveys else reduction.local((), self._classes)
        whole = reduction.without_classes(local) if has_labels else local
        key = ReplicaKey(reduction.layout.device, 0)
        reduction.replicas = {key: whole} if reduction.has_run else {}
        loss = stats._layer_losses(reduction, stats._merge(reduction, local, self._classes)).sum()
        if loss.requires_grad:
            loss.backward()
        self.loss = loss.detach().to(reduction.dtype)

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        stats = self._stats
        for index, (part, (leaves, _)) in enumerate(zip(self._parts, self._leaves, strict=True)):
            with torch.random.fork_rng(self._gpus):
                torch.set_rng_state(self._random_states[index][0])
                for gpu, state in zip(self._gpus, self._random_states[index][1:], strict=True):
                    torch.cuda.set_rng_state(state, gpu)
                with stats:
                    output = self._run(part)
            reduction = self._alone(stats._recording(for_gradient=True))
            table, _ = reduction.local(self._labels[index], self._classes)
            gradients: Any = leaves.mean.grad, leaves.var.grad
            pulled = (torch.stack(gradients) * torch.stack(table[1:])).sum()
            share = pulled - pulled.detach() + self.loss / len(self._parts)
            share = stats._tied(share.to(self.loss.dtype))
            stats._router.per_thread.latest = self._whole
            yield output, share
