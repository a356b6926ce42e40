"""``FeatureStatistics``, the public face of this package."""

import math
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any, TypeVar

from torch import Tensor, nn

from deepinv.distributed.ddp import tie, watch_outputs
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.global_modes import eager, is_transformed
from deepinv.execution.state import State
from deepinv.modules.copies import named_layers, unwrap
from deepinv.statistics.groups import group_losses, size_list
from deepinv.statistics.hooks import Router, seeing_direct_calls
from deepinv.statistics.layers import (
    Layer,
    View,
    are_untrained,
    find_layers,
    is_borrowed,
    passes_tokens_first,
    views_by_name,
)
from deepinv.statistics.micro_batches import MicroBatches
from deepinv.statistics.moments import Moments
from deepinv.statistics.normalised_input import abandon
from deepinv.statistics.origin import Preprocessing
from deepinv.statistics.overrides import overriding
from deepinv.statistics.recording import Recording, ReplicaKey
from deepinv.statistics.reduction import (
    Labels,
    Local,
    Merged,
    Objective,
    Reduction,
    label_list,
    with_graph,
)
from deepinv.statistics.survey import Survey
from deepinv.statistics.tables import NAMED, Divergence, Table
from deepinv.statistics.targets import OWN_VIEW, Statistics, Targets
from deepinv.torch_internals import never_compiled

_Part = TypeVar("_Part")


class FeatureStatistics:
    """How far the means and variances of a model's features are from their targets.

    By default the features are the inputs of BatchNorm layers, and the targets are their running
    statistics. That is the loss of DeepInversion (Yin et al. 2020, arXiv 1912.08795). It is merged
    exactly over DataParallel replicas and distributed ranks. Every rank must call ``loss()``, and
    ``backward``, even with an empty shard. All get the same value if they hold the same targets,
    and after DDP's averaging the parameter gradients are those of one process on the whole batch.

    Args:
        model: A module, plain or wrapped in DataParallel, DDP or ``torch.compile``.
        layers: Names or globs of the modules to measure. By default they are those of recorded
            ``targets``, or else those with running statistics and those that ``targets`` names.
        at: ``"input"`` or ``"output"``. The default is that of recorded ``targets``, or the input.
        view: The axis of the channels, or a function from a layer's first argument or its output
            to a tensor shaped (samples, channels, ...). A dict gives views by name or glob.
        divergence: ``"kl"`` sums over layers the root of the channel mean of
            ``((v + (mean - running_mean)**2) / t - 1 - log(v / t)) / 2``, with ``v = var + eps``
            and ``t = running_var + eps``. ``"l2"``, the paper's, sums
            ``|mean - running_mean| + |var - running_var|`` in the Euclidean norm. A callable maps
            one layer's ``(measured, target)`` moments to a scalar.
        scope: ``"global"`` merges all moments before the divergence. ``"replica"`` takes the
            divergence on each replica, and averages by sample count.
        layer_weights: Factors by layer name. Other layers weigh 1.
        targets: What ``record_statistics`` returned, or any dict of ``Moments`` by layer name.
            Recorded targets are refused if the model has other weights now.
        preprocessing: A description of how the inputs are prepared, as in ``record_statistics``.
            Targets that were recorded with another are refused.
        per_sample: Whether to keep each sample's moments, which labels, ``group_losses`` and
            ``sample_moments`` need. By default they are kept if the targets have classes, until a
            recording that has no gradients passes 32 batches.
        carry: Pool each batch with the earlier ones, which weigh as their number of samples, and
            at most this share. The gradient is divided by the batch's own share.
        remember: Whether each batch whose loss you take joins the earlier ones. With ``False``
            only those in a ``remembering`` block do, which suits many steps on the same images.
        process_group: The ranks to merge over. By default they are those of the model's DDP
            wrapper or SyncBatchNorm layers, or else all.
        sync: ``False`` keeps to this process.

    Example:
        >>> import torch
        >>> model = nn.BatchNorm1d(1).eval()
        >>> _ = model.running_mean.fill_(2.0)
        >>> stats = FeatureStatistics(model, divergence="l2")
        >>> with stats:
        ...     _ = model(torch.tensor([[4.0], [6.0]]))
        >>> stats.loss()
        tensor(3.)
        >>> stats.close()
    """

    _is_private = False
    _checks_rows = True

    def __init__(
        self,
        model: nn.Module,
        *,
        layers: str | Sequence[str] | None = None,
        at: str | None = None,
        view: View | Mapping[str, View] | None = None,
        divergence: str | Divergence = "kl",
        scope: str = "global",
        layer_weights: Mapping[str, float] | None = None,
        targets: Targets | None = None,
        preprocessing: Preprocessing | None = None,
        per_sample: bool | None = None,
        carry: float = 0.0,
        remember: bool = True,
        process_group: "ProcessGroup | None" = None,
        sync: bool = True,
    ) -> None:
        if not callable(divergence) and divergence not in NAMED:
            raise ValueError(f"divergence must be 'kl', 'l2' or a callable, not {divergence!r}")
        if scope not in ("global", "replica"):
            raise ValueError(f"scope must be 'global' or 'replica', not {scope!r}")
        if not 0 <= carry <= 1 or (carry and scope != "global"):
            raise ValueError(f"carry is {carry}. It must be from 0 to 1, and needs scope='global'")
        goals = Statistics.of(targets)
        if at not in (None, "input", "output"):
            raise ValueError(f"at must be 'input' or 'output', not {at!r}")
        if at and goals.at and at != goals.at:
            raise ValueError(f"at is {at!r}, but the targets were recorded at the {goals.at}")
        if layers is None and goals.at:
            layers = list(goals)
        self._patterns = [layers] if isinstance(layers, str) else layers and list(layers)
        self._model, self._at, self._views = model, at, views_by_name(model, view)
        weights = {name: float(weight) for name, weight in (layer_weights or {}).items()}
        self._objective = Objective(goals, divergence, scope, weights, carry)
        self._per_sample, self._remembers = per_sample, remember
        self._process_group, self._sync = process_group, sync
        self._router = Router()
        self._check_options(self._find_layers())
        goals.check(model, preprocessing)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_objective" not in state:  # saved inside a model by version 0.3 or earlier
            options = (state.pop(f"_{key}") for key in ("divergence", "scope", "weights"))
            objective = Objective(Statistics(state.pop("_targets")), *options, carry=0)  # type: ignore[misc]
            state |= dict.fromkeys(("_patterns", "_at", "_per_sample"))
            state |= {"_objective": objective, "_views": {}, "_remembers": True}
        vars(self).update(state)

    def layers(self) -> list[Layer]:
        """What is measured in the model as it is now. Each has a ``name`` and a ``module``."""
        return list(self._survey().layers)

    def _survey(self) -> Survey:
        survey = self._router.survey
        if survey is None or not survey.is_current():
            survey = self._router.survey = Survey(self._model, self._find_layers())
        return survey

    def _find_layers(self) -> list[Layer]:
        targets, found = self._objective.targets, []
        modules = dict(named_layers(self._model))
        per_sample = bool(targets.classes) if self._per_sample is None else self._per_sample
        for name, module in find_layers(self._model, targets, self._patterns).items():
            at = (targets.at if name in targets else None) or self._at or "input"
            view: Any = self._views.get(name, targets.views.get(name))
            if view == OWN_VIEW:
                raise ValueError(
                    f"layer {name!r} was recorded through a function, which a file cannot hold. "
                    "Pass the same view again"
                )
            tokens_first = bool(name) and passes_tokens_first(modules[name.rpartition(".")[0]])
            found.append(Layer(name, module, at, view, per_sample, tokens_first))
        return found

    def _check_options(self, layers: list[Layer]) -> None:
        channels = {layer.name: layer.channels for layer in layers}
        targets, weights = self._objective.targets, self._objective.weights
        named = {"layer_weights": weights, "targets": targets if self._patterns is None else {}}
        for option, names in named.items():
            if unknown := [name for name in names if name not in channels]:
                raise ValueError(
                    f"{option} names unknown layers {unknown}. The layers are {list(channels)}"
                )
        for name, weight in weights.items():
            if not math.isfinite(weight):
                raise ValueError(f"layer_weights[{name!r}] is {weight}, and must be finite")
        for name, (_, mean, var) in targets.items():
            width = channels.get(name) or mean.numel()
            if not mean.shape == var.shape == (width,):
                raise ValueError(
                    f"targets[{name!r}] has shapes {tuple(mean.shape)} and {tuple(var.shape)}, "
                    f"but the layer has {width} channels"
                )

    def _warn_if_untrained(self, layers: list[Layer]) -> None:
        targets = self._objective.targets
        if are_untrained([x for x in layers if x.has_own_target and x.name not in targets]):
            warnings.warn(
                "all running statistics are still 0 and 1, so the model has seen no data. "
                "Were its trained weights loaded?",
                stacklevel=1,
            )

    @contextmanager
    def _record(self) -> Iterator[Recording]:
        router = self._router
        router.per_thread.latest = None
        survey, objective = self._survey(), replace(self._objective)
        layers = survey.layers
        is_first = not router.is_attached
        if is_first and not self._is_private:
            self._warn_if_untrained(layers)
        router.attach(layers, self._is_private)
        keeps = "replicas" if objective.scope == "replica" else None
        recording = Recording(
            layers,
            objective.targets,
            self._model,
            keeps="samples" if self._per_sample else keeps,
            is_private=self._is_private,
            tables=survey.tables,
        )
        recording.objective, recording.row_faults = objective, survey.sample_axes.faults
        router.per_thread.latest = recording
        router.start(recording)
        try:
            with ExitStack() as stack:
                stack.enter_context(eager.hold())
                for encoder in survey.nesting_encoders:
                    stack.enter_context(overriding(encoder, "use_nested_tensor", False))
                if self._checks_rows:
                    stack.enter_context(survey.sample_axes.checking(recording))
                stack.enter_context(watch_outputs(unwrap(self._model), recording.ddp_outputs))
                for kind in survey.directly_called:
                    stack.enter_context(seeing_direct_calls(kind))
                yield recording
        except BaseException as error:
            if not isinstance(error, Exception):
                abandon()
            router.per_thread.latest = None
            raise
        finally:
            router.stop(recording)
        for layer in layers:
            is_missed = is_first and layer.has_own_target and not recording.saw(layer)
            if is_missed and is_borrowed(layer.module, self._model):
                warnings.warn(
                    f"layer {layer.name!r} is not measured: another module seems to use its "
                    "statistics or its forward without calling it. Call it as layer(x)",
                    stacklevel=1,
                )
            recording.keep_target(layer, layer.module)
        router.per_thread.latest = recording

    @never_compiled
    def __enter__(self) -> "FeatureStatistics":
        block = self._record()
        block.__enter__()
        vars(self._router.per_thread).setdefault("blocks", []).append(block)
        return self

    @never_compiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._router.per_thread.blocks.pop().__exit__(kind, error, traceback)

    def _recording(self, for_gradient: bool = False) -> Recording:
        recording: Recording | None = getattr(self._router.per_thread, "latest", None)
        if recording is None:
            raise RuntimeError("this thread has no recording. Call the model inside `with stats:`")
        if for_gradient and recording.reentrant_layer is not None:
            raise RuntimeError(
                f"layer {recording.reentrant_layer!r} ran under reentrant checkpointing, where "
                "its statistics get no gradient. Pass use_reentrant=False to checkpoint"
            )
        return recording

    def _reduction(self, for_gradient: bool = False) -> Reduction:
        recording = self._recording(for_gradient)
        if recording.cache is None:
            group = Group.of(self._process_group, self._sync, self._model, recording.ddp)
            with with_graph():
                recording.cache = Reduction(recording, recording.objective, group)
        return recording.cache

    @with_graph()
    def _merged(self, reduction: Reduction, labels: Labels | None = None) -> Merged:
        if labels is None:
            return reduction.merged or self._merge(reduction, reduction.local(), None)
        labels = label_list(labels)
        classes = reduction.classes(labels)
        return self._merge(reduction, reduction.local(labels, classes), classes)

    def _merge(self, reduction: Reduction, local: Local, classes: list[int] | None) -> Merged:
        merged = reduction.merge(local, classes)
        if self._objective.carry and self._remembers:
            self._objective.history = reduction.history()
        return merged

    def _layer_losses(self, reduction: Reduction, merged: Merged) -> Tensor:
        if reduction.unaimed:
            self._check_targets(reduction, reduction.layout.seen(merged.table, reduction.dtype))
        return merged.layer_losses

    def _check_targets(self, reduction: Reduction, measured: Container[str]) -> None:
        if missing := [name for name in reduction.unaimed if name in measured]:
            raise ValueError(
                f"there is no target for the layers {missing}. Record them on data with "
                "deepinv.record_statistics, and pass the result as targets"
            )

    def _tied(self, loss: Tensor) -> Tensor:
        """Parameters after the last measured layer do not move the loss, but DDP waits for them."""
        return loss if is_transformed(loss) else tie(loss, self._recording().ddp_outputs)

    def loss(self, labels: Labels | None = None) -> Tensor:
        """The weighted sum of the layers' divergences, on the caller's device.

        With ``labels``, one for each of this rank's samples, each class is compared with its own
        target, and the result is the mean over the classes that any rank has. Samples with the
        label -1 form one more class, whose target is the whole data's.
        """
        reduction = self._reduction(for_gradient=True)
        self._recording().groups = None
        losses = self._layer_losses(reduction, self._merged(reduction, labels))
        return self._tied(losses.sum().to(reduction.dtype))

    @with_graph()
    def group_losses(self, sizes: Sequence[int], labels: Labels | None = None) -> Tensor:
        """The loss of each group, where this rank's batch is groups of ``sizes`` samples in a row.

        Each is what ``loss(labels)`` gives for a recording of that group alone with ``sync=False``.
        This needs ``per_sample=True``. It takes no collective, and does not wait for a GPU if the
        ``labels`` are on the CPU. Afterwards, ``layer_losses`` gives the mean over the groups.

        Example:
            >>> import torch
            >>> model = nn.BatchNorm1d(1).eval()
            >>> _ = model.running_mean.fill_(2.0)
            >>> with FeatureStatistics(model, divergence="l2", per_sample=True) as stats:
            ...     _ = model(torch.tensor([[4.0], [6.0], [1.0], [3.0]]))
            >>> stats.group_losses([2, 2])
            tensor([3., 0.])
        """
        recording, sizes = self._recording(for_gradient=True), size_list(sizes)
        if self._objective.carry or self._objective.scope != "global":
            raise ValueError("groups are independent, so they need carry=0 and scope='global'")
        reduction = Reduction(recording, recording.objective, Group())
        if sum(sizes):
            reduction.check_has_run()
        self._check_targets(reduction, recording.seen_widths)
        labels = None if labels is None else label_list(labels)
        recording.groups = group_losses(reduction, sizes, labels)
        return self._tied(recording.groups.losses.sum(1).to(reduction.dtype))

    def moments(self) -> dict[str, Moments]:
        """Differentiable moments over all replicas and ranks, for each layer that saw values.

        ``loss()``, ``moments()`` and ``layer_losses()`` share one collective. The first of them
        runs it, and must be called on every rank. A call with labels always runs it.
        """
        reduction = self._reduction(for_gradient=True)
        return reduction.layout.seen(self._merged(reduction).table, reduction.dtype)

    def sample_moments(self) -> dict[str, Moments]:
        """Differentiable moments with a row for each of this rank's samples, in batch order."""
        reduction = self._reduction(for_gradient=True)
        count, *columns = reduction.samples()
        if not (count == count[:1]).all():
            raise ValueError("the samples differ in size. Record each size by itself")
        table = Table(count[:1].sum(0), *columns)
        moments = reduction.layout.split(table, reduction.dtype)
        return {name: moments[name] for name in moments if name in self._recording().seen_widths}

    def layer_losses(self, labels: Labels | None = None) -> dict[str, Tensor]:
        """The share of ``loss(labels)`` of each layer that saw values, detached.

        After ``group_losses`` it is the mean over the groups, of all ranks unless ``sync=False``.
        """
        recording = self._recording()
        if recording.groups is not None:
            if labels is not None:
                self.group_losses(recording.groups.sizes, labels)
            ranks = Group.of(self._process_group, self._sync, self._model, recording.ddp)
            return {k: x.to(recording.dtype) for k, x in recording.groups.mean(ranks).items()}
        reduction = self._reduction()
        merged = self._merged(reduction, labels)
        shares = self._layer_losses(reduction, merged).detach().to(reduction.dtype)
        layers = zip(reduction.layout.sizes, shares, merged.table.count.tolist(), strict=True)
        return {name: share for name, share, count in layers if count}

    def replica_losses(self) -> dict[ReplicaKey, Tensor]:
        """The loss that each replica of this process has by itself, on its ``key.device``."""
        reduction = self._reduction(for_gradient=True)
        with with_graph():
            losses = reduction.replica_losses()
        for key, (table, _) in reduction.replicas.items():
            self._layer_losses(reduction, Merged(table, losses[key]))
        return {key: one.sum().to(key.device, reduction.dtype) for key, one in losses.items()}

    def micro_batches(
        self,
        run: Callable[[_Part], Any],
        parts: Sequence[_Part],
        labels: Sequence[Labels] | None = None,
    ) -> MicroBatches:
        """The loss and gradient of a whole batch, with the memory of one of its ``parts``.

        ``run(part)`` calls the model, and ``labels`` has those of each part. This call runs every
        part without a graph, and takes the collectives, so every rank must make it. Iterating over
        the result runs each part again, with the same random numbers, and gives ``run``'s result
        and a scalar. Call ``backward`` on each scalar: their gradients add up to that of the whole
        batch's loss. The result's ``loss`` is its value.

        Example:
            >>> import torch
            >>> model = nn.BatchNorm1d(1).eval()
            >>> _ = model.running_mean.fill_(2.0)
            >>> x = torch.tensor([[4.0], [6.0]], requires_grad=True)
            >>> stats = FeatureStatistics(model, divergence="l2")
            >>> for output, loss in stats.micro_batches(model, x.split(1)):
            ...     loss.backward()
            >>> stats.loss().item(), x.grad.tolist()
            (3.0, [[0.5], [0.5]])
        """
        return MicroBatches(self, run, parts, labels)

    @contextmanager
    def remembering(self, labels: Labels | None = None) -> Iterator[None]:
        """A recording that only joins the batches that ``carry`` pools. Every rank enters it."""
        latest = getattr(self._router.per_thread, "latest", None)
        with self:
            yield
        reduction = self._reduction()
        self._merged(reduction, labels)
        self._objective.history = reduction.history()
        self._router.per_thread.latest = latest

    def state_dict(self) -> State:
        """The earlier batches that ``carry`` pools, for a checkpoint."""
        history = self._objective.history
        groups = {"all": history} | {str(label): one for label, one in history.classes.items()}
        return {key: {name: list(x) for name, x in one.items()} for key, one in groups.items()}

    def load_state_dict(self, state: State) -> None:
        """Take what ``state_dict`` returned. An empty dict forgets all earlier batches."""
        groups = {key: {name: Moments(*x) for name, x in one.items()} for key, one in state.items()}
        whole = groups.pop("all", {})
        self._objective.history = Statistics(whole, {int(k): one for k, one in groups.items()})

    def close(self) -> None:
        """Take the hooks off and forget the last recording. Entering again puts them back."""
        self._router.detach(self._model)
        self._router.survey = None
        self._router.per_thread.latest = None
