"""The statistics of a whole data set, gathered batch by batch in constant memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.state import PerRank, State
from deepinv.modules.copies import unwrap
from deepinv.modules.inputs import call, sample_count
from deepinv.statistics.layers import View, device_of, norm_layers
from deepinv.statistics.moments import Moments
from deepinv.statistics.origin import Origin, Preprocessing, as_json
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.recording import Recording
from deepinv.statistics.reduction import NO_CLASS, label_list
from deepinv.statistics.tables import Layout, Table, stack
from deepinv.statistics.targets import OWN_VIEW, Statistics
from deepinv.torch_internals import pytree

_BATCHES_BETWEEN_CHECKS = 16  # after which the ranks tell each other of a fault in their data
_PROGRESS_SECONDS = 1  # before the bar shows and between its updates, so that logs stay short
_TENSOR_BATCH = 64  # samples at a time, where a whole data set comes as one tensor


def are_images_alike(items: Sequence[Any]) -> bool:
    """Whether they are tensors that could each be a sample, or a batch, for the same model."""
    if not all(isinstance(x, Tensor) for x in items):
        return False
    kinds = {(x.dtype, x.ndim, x.shape[-3] if x.ndim > 2 else x.shape[-1:]) for x in items}
    return len(kinds) == 1 and (items[0].is_floating_point() or len(items) > 3)


def list_of_samples(items: Sequence[Any]) -> ValueError:
    return ValueError(
        f"a batch is {len(items)} tensors of one kind, and only the first would count, as the x of "
        "(x, labels). Join samples with torch.stack or torch.cat, or pass x alone"
    )


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and the labels, from ``x``, ``(x, labels, ...)`` or a dict with ``"labels"``."""
    if isinstance(batch, Mapping):
        return {key: one for key, one in batch.items() if key != "labels"}, batch.get("labels")
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) > 2 and are_images_alike(batch):
        raise list_of_samples(batch)
    return batch[0], batch[1] if len(batch) > 1 else None


def _batched(loader: Iterable[Any]) -> Iterable[Any]:
    return loader.split(_TENSOR_BATCH) if isinstance(loader, Tensor) else loader


def batches_of(loader: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    return map(split_batch, _batched(loader))


class Meter(FeatureStatistics):
    """A recorder that needs no targets, and keeps to its own process and to its own block."""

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

    def recording(self) -> AbstractContextManager[Recording]:
        """As ``with self``, for blocks that take turns on one thread. Read it before any await."""
        return self._record()

    def trust_rows(self) -> None:
        """Make no more trials of which axis holds the samples."""
        self._checks_rows = False

    @property
    def has_run(self) -> bool:
        return self._reduction().has_run

    def samples(self, count: int | None) -> dict[str, Moments]:
        """The latest recording, on the CPU, with a row for each of its ``count`` samples."""
        reduction = self._reduction()
        counts, means, variances = reduction.samples(count).detach()
        table = Table(counts.sum(0).cpu(), means.cpu(), variances.cpu())
        return reduction.layout.seen(table, reduction.dtype)

    def views(self) -> dict[str, int | str]:
        """Those of the layers that have one, as a file holds them."""
        return {x.name: OWN_VIEW if callable(x.view) else x.view for x in self.layers() if x.view}

    def described(
        self, moments: Statistics, preprocessing: Preprocessing | None = None
    ) -> Statistics:
        """``moments`` in the model's order, with where and with what they were measured."""
        layers = [layer for layer in self.layers() if layer.name in moments]
        views = {name: view for name, view in self.views().items() if name in moments}
        in_order = {layer.name: moments[layer.name] for layer in layers}
        origin = Origin.of(self._model, preprocessing)
        return Statistics(in_order, moments.classes, layers[0].at, views, origin)


class Tally:
    """The moments of all that a ``meter`` has recorded on this rank, whole and by class."""

    def __init__(self, meter: Meter, group: Group) -> None:
        self.meter, self._group = meter, group
        self._layout: Layout | None = None
        self._rows: dict[int, Table] = {}  # by label
        # The same by layer, where they wait for a batch that gives them a layout.
        self._waiting: dict[int, dict[str, Moments]] = {}
        self._is_double = False  # whether the features are

    def add(self, labels: list[int] | None = None) -> None:
        """Count the meter's latest recording."""
        reduction = self.meter._reduction()
        classes = sorted(set(labels)) if labels else [NO_CLASS]
        table = reduction.local(labels, classes).table if labels else stack([reduction.local()[0]])
        layout = self._widen(reduction.layout)
        if layout.sizes != reduction.layout.sizes:  # another branch ran
            rows = (reduction.layout.seen(table.row(i), torch.float64) for i in range(len(classes)))
            table = stack([layout.table(row) for row in rows])
        self._is_double = reduction.dtype == torch.float64
        nothing = layout.table({})
        table = layout.pool(stack([stack([self._rows.get(k, nothing) for k in classes]), table]))
        for index, label in enumerate(classes):  # a view would keep all rows alive
            self._rows[label] = Table(*(column.clone() for column in table.row(index)))

    def _widen(self, batch: Layout) -> Layout:
        """Put the rows in a layout that has the layers of ``batch``, and those seen before."""
        if self._layout is not None and self._layout.sizes == batch.sizes:
            return self._layout
        earlier, sizes = self._by_label(), dict(batch.sizes)
        for moments in earlier.values():
            for name, (_, mean, _) in moments.items():
                if sizes[name] not in (0, len(mean)):
                    raise ValueError(
                        f"layer {name!r} had {len(mean)} channels, and now has {sizes[name]}. If "
                        "they are on another axis, give the layer a view"
                    )
                sizes[name] = len(mean)
        self._layout = layout = Layout(sizes, [0.0] * len(sizes), batch.device)
        self._rows, self._waiting = {k: layout.table(x) for k, x in earlier.items()}, {}
        return layout

    def _by_label(self) -> dict[int, dict[str, Moments]]:
        if self._layout is None:
            return self._waiting
        return {k: self._layout.seen(row, torch.float64) for k, row in self._rows.items()}

    def layer_that_overflowed(self, labels: list[int] | None) -> str | None:
        """The first whose moments are not finite, after a batch with these ``labels``."""
        rows = stack([self._rows[label] for label in set(labels or [NO_CLASS])])
        is_broken = ~(rows.mean + rows.var).isfinite().all(0)
        if self._layout is None or not is_broken.any():
            return None
        return list(self._layout.sizes)[int(self._layout.layer[is_broken][0])]

    def _local(self) -> Statistics:
        """Of this rank, with those that have no class under ``NO_CLASS``."""
        by_label = dict(sorted(self._by_label().items()))
        if self._layout is None:
            whole = sum(map(Statistics, by_label.values()), Statistics())
        else:
            rows = stack([self._rows[label] for label in by_label])
            whole = Statistics(self._layout.seen(self._layout.pool(rows), torch.float64))
        return Statistics(whole, by_label).to("cpu")

    def state_dict(self) -> State:
        return {"ranks": PerRank(self._local().tensors()), "double": PerRank(self._is_double)}

    def load_state_dict(self, state: State) -> None:
        saved = map(Statistics.from_tensors, state["ranks"][self._group.rank :: self._group.size])
        self._layout, self._rows, self._waiting = None, {}, sum(saved, Statistics()).classes
        self._is_double = any(state.get("double", ()))

    def total(self, preprocessing: Preprocessing | None = None) -> Statistics:
        """Over all ranks, each of which must call this."""
        ranks = all_gather_objects((self._local(), self._is_double), self._group)
        parts, are_double = zip(*ranks, strict=True)
        total = sum(parts, Statistics())
        if not total:
            raise ValueError("no layer saw a value: there were no samples, or the layers never run")
        for name, (_, mean, var) in total.items():
            if not (mean.isfinite().all() and var.isfinite().all()):
                raise ValueError(f"the features at layer {name!r} were not finite")
        dtype = torch.float64 if any(are_double) else torch.float32  # a thousand classes are large
        classes = {
            label: {k: Moments(n, mean.to(dtype), var.to(dtype)) for k, (n, mean, var) in x.items()}
            for label, x in total.classes.items()
            if label != NO_CLASS
        }
        return self.meter.described(Statistics(total, classes), preprocessing)


def _are_all_done(group: Group, fault: str | None, is_done: bool) -> bool:
    """Every rank raises the first one's ``fault``. A rank that is done asks until all are."""
    faults, done = zip(*all_gather_objects((fault, is_done), group), strict=True)
    for rank, found in enumerate(faults):
        if found is not None:
            raise ValueError(f"on rank {rank}, {found}" if group.size > 1 else found)
    return all(done)


def record_statistics(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layers: str | Sequence[str] | None = None,
    at: str = "input",
    view: View | Mapping[str, View] | None = None,
    by_class: bool = False,
    preprocessing: Preprocessing | None = None,
    progress: bool = True,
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
        preprocessing: A dict that says how the batches were prepared, such as
            ``{"mean": 0.5, "std": 0.25}``. The result keeps it, beside checksums of the weights.
        progress: Whether rank 0 shows a progress bar on standard error.

    Example:
        >>> model = nn.Sequential(nn.Linear(1, 1))
        >>> loader = [(torch.tensor([[1.0], [3.0], [8.0]]), torch.tensor([0, 0, 1]))]
        >>> targets = record_statistics(model, loader, layers="0", by_class=True)
        >>> targets["0"].mean.item(), targets.classes[0]["0"].mean.item()
        (4.0, 2.0)
    """
    group, preprocessing = Group.of(process_group, sync, model), as_json(preprocessing)
    meter = Meter(model, layers, at=at, view=view, per_sample=by_class)
    bar = tqdm(
        _batched(loader),
        desc="statistics",
        unit="batch",
        leave=False,
        delay=_PROGRESS_SECONDS,
        mininterval=_PROGRESS_SECONDS,
        disable=not progress or group.rank > 0,
    )
    with closing(meter), bar:
        tally, fault = Tally(meter, group), None
        for number, (x, labels) in enumerate(map(split_batch, bar), 1):
            labels = _checked_labels(x, labels) if by_class else None
            if sample_count(x):
                meter.run(x)
                tally.add(labels)
                layer = tally.layer_that_overflowed(labels)
                if fault is None and layer is not None:
                    fault = f"the features at layer {layer!r} were not finite in batch {number}"
            if not group.communicates or number % _BATCHES_BETWEEN_CHECKS == 1:
                _are_all_done(group, fault, is_done=False)
        while not _are_all_done(group, fault, is_done=True):
            pass
        return tally.total(preprocessing)


def _checked_labels(x: Any, labels: Any) -> list[int]:
    if labels is None:
        raise ValueError("by_class=True needs batches of (x, labels)")
    labels = label_list(labels)
    if len(labels) != sample_count(x):
        raise ValueError(f"a batch has {sample_count(x)} samples and {len(labels)} labels")
    return labels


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
