"""The statistics of a whole data set, gathered batch by batch in constant memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.state import PerRank, State
from deepinv.modules.copies import unwrap
from deepinv.modules.inputs import call, sample_count
from deepinv.statistics.layers import View, device_of, norm_layers
from deepinv.statistics.moments import Moments
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.reduction import NO_CLASS, label_list
from deepinv.statistics.tables import Layout, Table, stack
from deepinv.statistics.targets import OWN_VIEW, Statistics
from deepinv.torch_internals import pytree


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and the labels, from ``x``, ``(x, labels, ...)`` or a dict with ``"labels"``."""
    if isinstance(batch, Mapping):
        return {key: one for key, one in batch.items() if key != "labels"}, batch.get("labels")
    x, labels, *_ = (*batch, None) if isinstance(batch, tuple | list) else (batch, None)
    return x, labels


def batches_of(loader: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    return map(split_batch, loader.split(64) if isinstance(loader, Tensor) else loader)


class Meter(FeatureStatistics):
    """A recorder that needs no targets, and keeps to its own process and thread."""

    _is_private = True

    def __init__(self, model: nn.Module, layers: str | Sequence[str] | None, **where: Any) -> None:
        if layers is None and not (layers := norm_layers(model)):
            raise ValueError(
                f"{type(model).__name__} has no normalisation layer. Name the ones to measure in "
                "layers"
            )
        super().__init__(model, layers=layers, sync=False, **where)

    def run(self, x: Any) -> None:
        """Record a batch in evaluation mode. DDP is bypassed, so that ranks need not keep step."""
        model = self._model if isinstance(self._model, nn.DataParallel) else unwrap(self._model)
        x = pytree.tree_map_only(Tensor, lambda one: one.to(device_of(model)), x)
        training = [module for module in model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad(), self:
                call(model, x)
        finally:
            for module in training:
                module.training = True

    @property
    def has_run(self) -> bool:
        return self._reduction().has_run

    def samples(self, count: int | None) -> dict[str, Moments]:
        """The latest recording, with a row for each of its ``count`` samples."""
        reduction = self._reduction()
        table = reduction.samples(count).detach()
        return reduction.layout.seen(table._replace(count=table.count.sum(0)), reduction.dtype)

    def described(self, moments: Statistics) -> Statistics:
        """``moments`` in the model's order, with the places where they were measured."""
        layers = [layer for layer in self.layers() if layer.name in moments]
        views = {x.name: OWN_VIEW if callable(x.view) else x.view for x in layers if x.view}
        in_order = {layer.name: moments[layer.name] for layer in layers}
        return Statistics(in_order, moments.classes, layers[0].at, views)


class Tally:
    """The moments of all that a ``meter`` has recorded on this rank, whole and by class."""

    def __init__(self, meter: Meter, group: Group) -> None:
        self.meter, self._group, self._earlier = meter, group, Statistics()
        self._layout: Layout | None = None
        self._rows: dict[int, Table] = {}
        self._dtype = torch.float32

    def add(self, labels: list[int] | None = None) -> None:
        """Count the meter's latest recording."""
        reduction = self.meter._reduction()
        classes = sorted(set(labels)) if labels else [NO_CLASS]
        table = reduction.local(labels, classes).table if labels else stack([reduction.local()[0]])
        layout = reduction.layout
        if self._layout is not None and self._layout.sizes != layout.sizes:  # another branch ran
            self.resume(self.local())
            for name, (_, mean, _) in self._earlier.items():
                if layout.sizes[name] not in (0, len(mean)):
                    raise ValueError(
                        f"layer {name!r} had {len(mean)} channels, and now has "
                        f"{layout.sizes[name]}. If they are on another axis, give the layer a view"
                    )
        self._layout, self._dtype = layout, reduction.dtype
        nothing = layout.table({})
        table = layout.pool(stack([stack([self._rows.get(k, nothing) for k in classes]), table]))
        for index, label in enumerate(classes):  # a view would keep all rows alive
            self._rows[label] = Table(*(column.clone() for column in table.row(index)))

    def local(self) -> Statistics:
        if (layout := self._layout) is None:
            return self._earlier
        whole = layout.seen(layout.pool(stack(list(self._rows.values()))), torch.float64)
        classes = {k: layout.seen(v, self._dtype) for k, v in self._rows.items() if k != NO_CLASS}
        return self._earlier + Statistics(whole, classes).to("cpu")

    def resume(self, earlier: Statistics) -> None:
        self._earlier, self._layout, self._rows = earlier, None, {}

    def state_dict(self) -> State:
        return {"ranks": PerRank(self.local().tensors())}

    def load_state_dict(self, state: State) -> None:
        own = state["ranks"][self._group.rank :: self._group.size]
        self.resume(sum(map(Statistics.from_tensors, own), Statistics()))

    def total(self) -> Statistics:
        """Over all ranks, each of which must call this."""
        total = sum(all_gather_objects(self.local(), self._group), Statistics())
        if not total:
            raise ValueError("no layer saw a value: there were no samples, or the layers never run")
        for name, (_, mean, var) in total.items():
            if not (mean.isfinite().all() and var.isfinite().all()):
                raise ValueError(f"the features at layer {name!r} were not finite")
        return self.meter.described(total)


def record_statistics(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layers: str | Sequence[str] | None = None,
    at: str = "input",
    view: View | Mapping[str, View] | None = None,
    by_class: bool = False,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
) -> Statistics:
    """The exact moments of a model's features on a data set, as targets for ``FeatureStatistics``.

    The model runs in evaluation mode, and is left as it was. Memory does not grow with the number
    of batches. Every rank must call this with its own part of the data, which may have any number
    of batches, or none. All get the same result, on the CPU.

    Args:
        model: A module, plain or wrapped. Each batch is moved to its device.
        loader: Batches of ``x`` or of ``(x, labels)``, or dicts of keyword arguments and
            ``"labels"``. ``x`` may be a tuple or dict of several inputs.
        layers: Names or globs. By default they are all normalisation layers.
        at, view, process_group, sync: As in ``FeatureStatistics``.
        by_class: Also keep the moments of each class. The label -1 stands for no class.

    Example:
        >>> model = nn.Sequential(nn.Linear(1, 1))
        >>> loader = [(torch.tensor([[1.0], [3.0], [8.0]]), torch.tensor([0, 0, 1]))]
        >>> targets = record_statistics(model, loader, layers="0", by_class=True)
        >>> targets["0"].mean.item(), targets.classes[0]["0"].mean.item()
        (4.0, 2.0)
    """
    with closing(Meter(model, layers, at=at, view=view, per_sample=by_class)) as meter:
        tally = Tally(meter, Group.of(process_group, sync, model))
        for x, labels in batches_of(loader):
            if by_class and labels is None:
                raise ValueError("by_class=True needs batches of (x, labels)")
            own = label_list(labels) if by_class else None
            if own is not None and len(own) != sample_count(x):
                raise ValueError(f"a batch has {sample_count(x)} samples and {len(own)} labels")
            if sample_count(x):
                meter.run(x)
                tally.add(own)
        return tally.total()


class RunningGaps:
    """The moments of a set of images that streams by, and their divergence at each layer."""

    def __init__(self, model: nn.Module, group: Group, **options: Any) -> None:
        self._recorder = FeatureStatistics(model, per_sample=False, **options, **group.options)
        self.moments = Statistics()
        self.gaps: dict[str, float] = {}

    @contextmanager
    def record(self) -> Iterator[None]:
        """Add the model's calls in this block, on all ranks. Every rank must enter it."""
        with closing(self._recorder) as recorder:
            with torch.no_grad(), recorder:
                yield
            reduction = recorder._reduction()
            layout = reduction.layout
            batch = Statistics(layout.seen(recorder._merged(reduction).table, torch.float64))
            self.moments += batch
            gaps = reduction.losses(layout.table(self.moments)).tolist()
            aimed = self.moments.keys() - reduction.unaimed
            self.gaps = {k: gap for k, gap in zip(layout.sizes, gaps, strict=True) if k in aimed}

    def state_dict(self) -> State:
        return {"moments": {k: list(one) for k, one in self.moments.items()}, "gaps": self.gaps}

    def load_state_dict(self, state: State) -> None:
        self.gaps = state["gaps"]
        self.moments = Statistics({name: Moments(*one) for name, one in state["moments"].items()})

    @property
    def gap(self) -> float:
        """The mean over layers of the divergence."""
        return sum(self.gaps.values()) / len(self.gaps)
