"""Fidelity: how closely a compressed model agrees with its original, from 0 to 100."""

import copy
import math
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint, setting
from deepinv.evaluation.intervals import RESAMPLES, Interval, accuracy_loss, bootstrap_means
from deepinv.evaluation.margins import Margins
from deepinv.evaluation.uncertainty import error_uncertainty
from deepinv.execution.context import Context
from deepinv.images.datasets import Images, has_labels
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.models.outputs.channels import Channels, fidelity_of_error
from deepinv.models.outputs.head import centred
from deepinv.models.outputs.kind import OutputKind, Shown
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import Output

_CPU_PIXELS = 2**19  # in a batch. On a CPU, more only take memory
_SCALE_IMAGES = 32  # at most so many give the channels their scales
_KEPT_VALUES = 2**25  # in the outputs that are kept whole, for those scales or to estimate flips
_BUCKETS = 64  # of images, which the bootstrap draws, so that memory does not grow with the images
_EXAMPLES = 4  # that the report shows


class Example(NamedTuple):
    """An image as bytes, with what the original and the compressed model made of it."""

    pixels: Tensor
    before: Shown
    after: Shown


class Agreement(NamedTuple):
    """Two models on one set of ``images``.

    ``error`` is the channel error of the worst output, and ``side_error`` that of the worst beside
    the main one. The original ``responds`` if enough images bring out something to compare. If the
    kind of output is unclear, ``also_fidelity`` is the fidelity as the second kind.
    """

    fidelity: Interval
    error: Interval
    side_error: Interval
    images: int
    responds: bool = True
    accuracy: float | None = None
    reference_accuracy: float | None = None
    accuracy_loss: Interval | None = None
    also_fidelity: Interval | None = None
    worst: tuple[Example, ...] = ()


class _Answer(NamedTuple):
    """A batch's main output as the kind reads it, and all its tensors for the channel error."""

    main: Output
    tensors: dict[str, Tensor]


class _Tally(NamedTuple):
    """Counts that are summed into a few buckets of images, and the images that differ most.

    The keys of ``sums`` are ``images``, ``("channels", name)`` for each tensor, and where they
    apply ``kind``, ``also``, ``responses``, ``trials`` and ``hits``. Each example has a key to sort
    by. ``logits`` has both models' for the first images, where flips are estimated from them.
    """

    sums: dict[Any, Tensor]
    worst: list[tuple[tuple[float, float, int], Example]]
    logits: list[Tensor]


def _answer(model: ModelBase, images: Tensor) -> _Answer:
    outputs, output = model.outputs, model.run(images)
    tensors = outputs.compared(output)
    is_surely_classifier = model.kind.is_classifier and model.kind.also is None
    if is_surely_classifier and outputs.heads[outputs.main].ends_in is None:
        tensors[outputs.main] = centred(tensors[outputs.main], 1)  # a shift changes no probability
    return _Answer(outputs.read(output), tensors)


def _tensors_of_all_ranks(answers: list[_Answer], ranks: Group) -> list[dict[str, Tensor]]:
    """Those of each batch, on the CPU."""
    local = [{name: x.cpu() for name, x in answer.tensors.items()} for answer in answers]
    return [tensors for batches in all_gather_objects(local, ranks) for tensors in batches]


class Comparison:
    """Compares models with ``reference`` on ``data``. Every rank must make the same calls.

    On images that are ``held_out`` synthetic ones, the fidelity is an estimate of the real one.
    With the reference's ``margins``, it is the share of flips that the error would cause on those.
    Beyond chance, the real error may be a factor of ``uncertainty`` away. That is more for a
    ``retrained`` detector, which may have lost classes that no image shows.
    """

    @torch.no_grad()
    def __init__(
        self,
        reference: ImageModel,
        data: Images,
        context: Context,
        batch_size: int,
        *,
        held_out: bool = False,
        retrained: bool = False,
        margins: Margins | None = None,
    ) -> None:
        self._reference = reference
        self._data = data
        self._context = context
        self._is_held_out = held_out
        self._margins = margins
        self._count = len(data.labels)
        if context.world.device.type == "cpu":
            batch_size = min(batch_size, _CPU_PIXELS // math.prod(reference.input_size[1:]))
        self._batch_size = max(1, batch_size)

        image_values = sum(math.prod(head.shape[1:]) for head in reference.outputs.heads.values())
        self._kept_images = max(4, _KEPT_VALUES // image_values)
        scale_images = min(_SCALE_IMAGES, self._kept_images)
        chosen = range(0, self._count, math.ceil(self._count / scale_images))
        with context.world.sync_errors(), frozen(reference), oom_hint(setting("eval_batch_size")):
            self._known = {
                span: _answer(reference, context.precision.from_uint8(data.read(span)))
                for span in self._local_batches(chosen)
            }
        batches = _tensors_of_all_ranks(list(self._known.values()), context.world.host_group)
        self._channels: dict[str, Channels] = {}
        self._varies = False
        for name in batches[0]:
            y = torch.cat([tensors[name] for tensors in batches])
            self._channels[name] = Channels.of(y)
            self._varies |= not torch.allclose(y, y[:1], rtol=1e-5, atol=0)
        self.uncertainty = 1.0
        if held_out:
            self.uncertainty = error_uncertainty(
                sum(x[0].numel() for x in batches[0].values()),
                self._channels.values(),
                may_lose_classes=retrained and not reference.kind.is_classifier,
            )

    def on(self, context: Context) -> "Comparison":
        """The same comparison for the ranks of ``context``, such as this one alone."""
        moved = copy.copy(self)
        moved._context = context
        return moved

    def _local_batches(self, indices: range) -> list[range]:
        """This rank's even share of ``indices``."""
        local, size = indices[self._context.group.shard(len(indices))], self._batch_size
        return [local[start : start + size] for start in range(0, len(local), size)]

    def _counts(self, found: _Answer, expected: _Answer, span: range) -> dict[Any, Tensor]:
        """A row for each image of a batch, under the keys of ``_Tally.sums``."""
        kind = self._reference.kind
        counts: dict[Any, Tensor] = {"images": torch.ones(len(span))}
        for name, x in found.tensors.items():
            counts["channels", name] = self._channels[name].counts(x, expected.tensors[name])
        agreement = kind.agreement(found.main, expected.main)
        if agreement is not None:
            counts["kind"] = agreement
            counts["responses"] = ~kind.fidelity(agreement.double()).isnan()
            if not agreement.is_floating_point():
                counts["trials"] = agreement[..., 1].reshape(len(span), -1).sum(1)
        as_second_kind = kind.also.agreement(found.main, expected.main) if kind.also else None
        if as_second_kind is not None:
            counts["also"] = as_second_kind
        if has_labels(self._data) and kind.is_classifier:
            labels = self._data.labels[list(span)]
            hit, original_hit = (y.main.argmax(1).cpu() == labels for y in (found, expected))
            counts["hits"] = torch.stack((hit, original_hit, hit & original_hit), 1)
        return counts

    def _worst_first(
        self, counts: dict[Any, Tensor], span: range
    ) -> list[tuple[float, float, int]]:
        """For each image of a batch: its fidelity, its negated error and its index, sorted."""
        errors = [
            channels.error(counts["channels", name]).cpu()
            for name, channels in self._channels.items()
        ]
        fidelities = torch.zeros(len(span))
        if "kind" in counts:
            fidelities = self._reference.kind.fidelity(counts["kind"].double()).nan_to_num(100)
        negated_errors = -torch.stack(errors).sum(0)
        return sorted(zip(fidelities.tolist(), negated_errors.tolist(), span, strict=True))

    def _tally(self, model: ModelBase) -> _Tally:
        """That of this rank's batches."""
        kind = self._reference.kind
        sums, worst, logits = tally = _Tally({}, [], [])
        for span in self._local_batches(range(self._count)):
            pixels = self._data.read(span)
            images = self._context.precision.from_uint8(pixels)
            found = _answer(model, images)
            expected = self._known.get(span) or _answer(self._reference, images)
            counts = self._counts(found, expected, span)
            buckets = torch.tensor(span) % _BUCKETS
            for key, rows in counts.items():
                empty = torch.zeros(min(_BUCKETS, self._count), *rows.shape[1:]).double()
                sums[key] = sums.get(key, 0) + empty.index_add(0, buckets, rows.cpu().double())
            if self._margins is not None and span.start < self._kept_images:
                pair = torch.stack((found.main.cpu(), expected.main.cpu()), 1)
                logits.append(pair[: self._kept_images - span.start])
            if not isinstance(found.main, Tensor):
                continue
            for order in self._worst_first(counts, span)[:_EXAMPLES]:
                row = order[2] - span.start
                before = kind.shown(expected.main[row].cpu())
                after = kind.shown(found.main[row].cpu())
                if before is not None and after is not None:
                    worst.append((order, Example(pixels[row].clone(), before, after)))
            worst[:] = sorted(worst, key=itemgetter(0))[:_EXAMPLES]
        return tally

    def _tally_of_all_ranks(self, model: ModelBase) -> _Tally:
        world = self._context.world
        with (
            world.sync_errors(),
            frozen(model),
            frozen(self._reference),
            oom_hint(setting("eval_batch_size")),
        ):
            local_tally = self._tally(model)
        tallies = all_gather_objects(local_tally, world.host_group)
        sums: dict[Any, Any] = {
            key: sum(tally.sums.get(key, 0) for tally in tallies) for key in tallies[0].sums
        }
        worst = sorted((pair for tally in tallies for pair in tally.worst), key=itemgetter(0))
        logits = [batch for tally in tallies for batch in tally.logits]
        return _Tally(sums, worst[:_EXAMPLES], logits)

    def _error(self, means: dict[Any, Tensor], names: list[str]) -> Interval:
        """The channel error of the worst among the tensors of those ``names``."""
        errors = [self._channels[name].error(means["channels", name]) for name in names]
        errors.append(torch.zeros(1 + RESAMPLES).double())
        value, low, high = Interval.of(torch.stack(errors).amax(0))
        return Interval(value, low / self.uncertainty, high * self.uncertainty)

    def _counted(self, kind: OutputKind, counts: Tensor, trials: Tensor | None = None) -> Interval:
        """The fidelity from the bootstrap's means of ``kind.agreement``."""
        value, low, high = Interval.of(kind.fidelity(counts).nan_to_num(100))
        if trials is not None:  # a bootstrap cannot foresee a difference that it has not seen
            low = min(low, 100 * 0.1 ** (1 / max(1.0, float(trials.sum()))))
        best_factor = 1 / (self.uncertainty * kind.harshness) if self._is_held_out else 1.0
        return Interval(value, kind.scaled(low, self.uncertainty), kind.scaled(high, best_factor))

    def _fidelity(self, tally: _Tally, means: dict[Any, Tensor], main: list[str]) -> Interval:
        if self._margins is not None:
            found, expected = torch.cat(tally.logits).unbind(1)
            return self._margins.fidelity(found, expected, self.uncertainty)
        if "kind" in means:
            return self._counted(self._reference.kind, means["kind"], tally.sums.get("trials"))
        error = self._error(means, main)
        return Interval(*map(fidelity_of_error, (error.value, error.high, error.low)))

    def expected_fidelity(self, error: float) -> float:
        """About what fidelity a model would have, if that channel ``error`` were plain noise."""
        if self._margins is None:
            return fidelity_of_error(error)
        spread = self._channels[self._reference.outputs.main].variance.mean().sqrt()
        return 100 * (1 - self._margins.flips_of_noise(error * float(spread)))

    def _responds(self, sums: dict[Any, Tensor], means: dict[Any, Tensor], main: list[str]) -> bool:
        if self._is_held_out and not self._varies:
            return False
        if "kind" not in means:
            return all(self._channels[name].responds(means["channels", name][0]) for name in main)
        if self._reference.kind.is_classifier:
            return True
        return float(sums["responses"].sum()) >= min(self._count / 8, 8)

    @torch.no_grad()
    def __call__(self, model: ModelBase) -> Agreement:
        tally = self._tally_of_all_ranks(model)
        means = bootstrap_means(tally.sums)
        others = [name for name in self._channels if name in self._reference.outputs.others]
        main = [name for name in self._channels if name not in others]
        also = self._reference.kind.also
        agreement = Agreement(
            fidelity=self._fidelity(tally, means, main),
            error=self._error(means, list(self._channels)),
            side_error=self._error(means, others),
            images=self._count,
            responds=self._responds(tally.sums, means, main),
            also_fidelity=None if also is None else self._counted(also, means["also"]),
            worst=tuple(example for _, example in tally.worst),
        )
        if "hits" not in tally.sums:
            return agreement
        hits, original_hits, shared_hits = map(round, tally.sums["hits"].sum(0).tolist())
        lost, gained = original_hits - shared_hits, hits - shared_hits
        return agreement._replace(
            accuracy=100 * hits / self._count,
            reference_accuracy=100 * original_hits / self._count,
            accuracy_loss=accuracy_loss(lost, gained, self._count),
        )
