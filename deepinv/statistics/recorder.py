"""``FeatureStatistics``, the public face of this package."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import TracebackType

from torch import Tensor, nn

from deepinv.distributed.ddp import tie, watch_outputs
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.global_modes import eager, is_transformed
from deepinv.modules.copies import unwrap
from deepinv.statistics.hooks import Router, seeing_direct_calls
from deepinv.statistics.layers import Layer, are_untrained, find_layers, is_borrowed
from deepinv.statistics.moments import Moments
from deepinv.statistics.normalised_input import abandon
from deepinv.statistics.recording import Recording, ReplicaKey
from deepinv.statistics.reduction import NAMED, Divergence, Reduction
from deepinv.torch_internals import never_compiled


class FeatureStatistics:
    """How far the inputs of a model's BatchNorm layers are from their running statistics.

    This is the loss of DeepInversion (Yin et al. 2020, arXiv 1912.08795), merged exactly over
    DataParallel replicas and distributed ranks. Every rank must call ``loss()``, and
    ``backward``, even with an empty shard. All get the same value if they hold the same running
    statistics, and after DDP's averaging the parameter gradients are those of one process on the
    whole batch.

    Args:
        model: A module, plain or wrapped in DataParallel, DDP or ``torch.compile``.
        divergence: ``"kl"`` sums over layers the root of the channel mean of
            ``((v + (mean - running_mean)**2) / t - 1 - log(v / t)) / 2``, with ``v = var + eps``
            and ``t = running_var + eps``. ``"l2"``, the paper's, sums
            ``|mean - running_mean| + |var - running_var|`` in the Euclidean norm. A callable maps
            one layer's ``(measured, target)`` moments to a scalar.
        scope: ``"global"`` merges all moments before the divergence. ``"replica"`` takes the
            divergence on each replica, and averages by sample count.
        layer_weights: Factors by layer name. Other layers weigh 1.
        targets: Moments by layer name, to use in place of the running statistics. They may
            also name LayerNorm and GroupNorm layers.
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

    def __init__(
        self,
        model: nn.Module,
        *,
        divergence: str | Divergence = "kl",
        scope: str = "global",
        layer_weights: Mapping[str, float] | None = None,
        targets: Mapping[str, Moments] | None = None,
        process_group: "ProcessGroup | None" = None,
        sync: bool = True,
    ) -> None:
        if not callable(divergence) and divergence not in NAMED:
            raise ValueError(f"divergence must be 'kl', 'l2' or a callable, not {divergence!r}")
        if scope not in ("global", "replica"):
            raise ValueError(f"scope must be 'global' or 'replica', not {scope!r}")
        self._model, self._divergence, self._scope = model, divergence, scope
        self._weights = {name: float(weight) for name, weight in (layer_weights or {}).items()}
        self._targets = {
            name: Moments(int(count), mean.detach(), var.detach())
            for name, (count, mean, var) in (targets or {}).items()
        }
        self._process_group, self._sync = process_group, sync
        self._router = Router()
        self._check_options(find_layers(model, self._targets))

    def _check_options(self, layers: list[Layer]) -> None:
        channels = {layer.name: layer.channels for layer in layers}
        for option, names in (("layer_weights", self._weights), ("targets", self._targets)):
            if unknown := [name for name in names if name not in channels]:
                raise ValueError(
                    f"{option} names unknown layers {unknown}. The layers are {list(channels)}"
                )
        for name, weight in self._weights.items():
            if not math.isfinite(weight):
                raise ValueError(f"layer_weights[{name!r}] is {weight}, and must be finite")
        for name, (_, mean, var) in self._targets.items():
            if not mean.shape == var.shape == (channels[name],):
                raise ValueError(
                    f"targets[{name!r}] has shapes {tuple(mean.shape)} and {tuple(var.shape)}, "
                    f"but the layer has {channels[name]} channels"
                )

    def _warn_if_untrained(self, layers: list[Layer]) -> None:
        if are_untrained([layer for layer in layers if layer.name not in self._targets]):
            warnings.warn(
                "all running statistics are still 0 and 1, so the model has seen no data. "
                "Were its trained weights loaded?",
                stacklevel=1,
            )

    @contextmanager
    def _record(self) -> Iterator[None]:
        router = self._router
        router.per_thread.latest = None
        layers = find_layers(self._model, self._targets)
        if is_first := not router.is_attached:
            self._warn_if_untrained(layers)
        router.attach(layers)
        recording = router.per_thread.latest = Recording(layers, self._targets)
        router.start(recording)
        try:
            with ExitStack() as stack:
                stack.enter_context(eager.hold())
                stack.enter_context(watch_outputs(unwrap(self._model), recording.ddp_outputs))
                kinds: set[type] = {type(layer.module) for layer in layers}
                for kind in kinds:
                    stack.enter_context(seeing_direct_calls(kind).hold())
                yield
        except BaseException as error:
            if not isinstance(error, Exception):
                abandon()
            router.per_thread.latest = None
            raise
        finally:
            router.stop(recording)
        for layer in layers:
            if is_first and not recording.saw(layer) and is_borrowed(layer.module, self._model):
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

    def _recording(self) -> Recording:
        recording: Recording | None = getattr(self._router.per_thread, "latest", None)
        if recording is None:
            raise RuntimeError("this thread has no recording. Call the model inside `with stats:`")
        return recording

    def _reduction(self, for_gradient: bool = False) -> Reduction:
        recording = self._recording()
        if for_gradient and recording.reentrant_layer is not None:
            raise RuntimeError(
                f"layer {recording.reentrant_layer!r} ran under reentrant checkpointing, where "
                "its statistics get no gradient. Pass use_reentrant=False to checkpoint"
            )
        if recording.cache is None:
            group = Group.of(self._process_group, self._sync, self._model, recording.ddp)
            recording.cache = self._reduce(recording, group)
        return recording.cache

    def _reduce(self, recording: Recording, group: Group) -> Reduction:
        return Reduction(recording, self._divergence, self._scope, self._weights, group)

    def loss(self) -> Tensor:
        """The weighted sum of the layers' divergences, on the caller's device."""
        reduction = self._reduction(for_gradient=True)
        loss = reduction.merged.layer_losses.sum().to(reduction.dtype)
        # Parameters after the last BatchNorm do not move the loss, but DDP waits for them.
        return loss if is_transformed(loss) else tie(loss, self._recording().ddp_outputs)

    def moments(self) -> dict[str, Moments]:
        """Differentiable moments over all replicas and ranks, for each layer that saw values.

        ``loss()``, ``moments()`` and ``layer_losses()`` share one collective. The first of them
        runs it, and must be called on every rank.
        """
        reduction = self._reduction(for_gradient=True)
        moments = reduction.layout.split(reduction.merged.table, reduction.dtype)
        return {name: one for name, one in zip(reduction.names, moments, strict=True) if one.count}

    def layer_losses(self) -> dict[str, Tensor]:
        """The share of ``loss()`` of each layer that saw values, detached."""
        reduction = self._reduction()
        shares = reduction.merged.layer_losses.detach().to(reduction.dtype)
        counts = reduction.merged.table.count.tolist()
        return {name: shares[i] for i, name in enumerate(reduction.names) if counts[i]}

    def replica_losses(self) -> dict[ReplicaKey, Tensor]:
        """The loss that each replica of this process has by itself, on its ``key.device``."""
        reduction = self._reduction(for_gradient=True)
        return {
            key: losses.sum().to(key.device, reduction.dtype)
            for key, losses in reduction.replica_losses.items()
        }

    def close(self) -> None:
        """Take the hooks off and forget the last recording. Entering again puts them back."""
        self._router.detach(self._model)
        self._router.per_thread.latest = None
