"""Fidelity: how closely a compressed model agrees with its original, from 0 to 100."""

import copy
import math
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint, setting
from deepinv.execution.context import Context
from deepinv.execution.rng import RngKey
from deepinv.images.datasets import Images, has_labels
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.models.outputs.channels import Channels
from deepinv.models.outputs.kind import Shown
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import Output

_CPU_PIXELS = 2**19  # in a batch. On a CPU, more only take memory
_SCALE_IMAGES = 32  # at most so many give the channels their scales
_SCALE_VALUES = 2**26  # and their outputs, which are kept, hold at most so many values
_BUCKETS = 64  # of images, which the bootstrap draws, so that memory does not grow with the images
_RESAMPLES = 200  # of the bootstrap
_TAIL = 0.05  # on each side of a 90% interval
_EXAMPLES = 4  # that the report shows
_STAND_IN = 1.12  # the measured factor between the errors on real and on synthetic images
_CLASSES_SHOWN = 32  # about so many of a detector's classes show in the synthetic images
_FORGOTTEN = 2.0  # allows for the others, which a retrained detector may have lost


class Interval(NamedTuple):
    """A measured ``value``, and the range in which the true one lies nine times in ten."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Tensor) -> "Interval":
        """From the measured value, followed by those of a bootstrap."""
        value, ordered = float(values[0]), values[1:].sort().values
        tail = int(_TAIL * _RESAMPLES)
        return cls(value, min(value, float(ordered[tail])), max(value, float(ordered[-1 - tail])))

    def text(self, digits: int = 1) -> str:
        return f"{self.value:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


class Example(NamedTuple):
    """An image as bytes, with what the original and the compressed model made of it."""

    pixels: Tensor
    before: Shown
    after: Shown


class Agreement(NamedTuple):
    """Two models on one set of ``images``.

    ``error`` is the channel error of the worst output, and ``side_error`` that of the worst beside
    the main one. The original ``responds`` if enough images bring out something to compare.
    """

    fidelity: Interval
    error: Interval
    side_error: Interval
    images: int
    responds: bool = True
    accuracy: float | None = None
    reference_accuracy: float | None = None
    worst: tuple[Example, ...] = ()


class _Answer(NamedTuple):
    """A batch's main output as the kind reads it, and all its tensors for the channel error."""

    main: Output
    tensors: dict[str, Tensor]


class _Tally(NamedTuple):
    """Counts that are summed into a few buckets of images, and the images that differ most.

    The keys of ``sums`` are ``images``, ``("channels", name)`` for each tensor, and where they
    apply ``kind``, ``responses``, ``trials`` and ``hits``. Each example has a key to sort by.
    """

    sums: dict[Any, Tensor]
    worst: list[tuple[tuple[float, float, int], Example]]


def _answer(model: ModelBase, images: Tensor) -> _Answer:
    output = model.run(images)
    return _Answer(model.outputs.read(output), model.outputs.compared(output))


def _tensors_of_all_ranks(answers: list[_Answer], ranks: Group) -> list[dict[str, Tensor]]:
    """Those of each batch, on the CPU."""
    local = [{name: x.cpu() for name, x in answer.tensors.items()} for answer in answers]
    return [tensors for batches in all_gather_objects(local, ranks) for tensors in batches]


def _less_sure(logits: Channels) -> Channels:
    """With few classes, refined images drive the logits further apart than real ones do.

    That would flatter the error, so their variance is limited, though to no less than a sixteenth.
    """
    limit = (logits.variance / 16).clamp(min=4 * len(logits.variance))
    return replace(logits, variance=logits.variance.minimum(limit))


def _bootstrap_means(sums: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """For each count its mean over the images, followed by its means in the resamples."""
    buckets = len(sums["images"])
    draws = RngKey(0).generator().multinomial(buckets, [1 / buckets] * buckets, _RESAMPLES)
    weights = torch.cat((torch.ones(1, buckets), torch.from_numpy(draws))).double()
    weights /= (weights @ sums["images"])[:, None]
    return {key: torch.tensordot(weights, counts, 1) for key, counts in sums.items()}


class Comparison:
    """Compares models with ``reference`` on ``data``. Every rank must make the same calls.

    On images that are ``held_out`` synthetic ones, the fidelity is an estimate of the real one.
    Beyond chance, the real error may be a factor of ``uncertainty`` away. That is more where an
    image gives very few values, as for two classes, since there is then little to average over.
    It is also more for a ``retrained`` detector, which may have lost classes that no image shows.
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
    ) -> None:
        self._reference = reference
        self._data = data
        self._context = context
        self._is_held_out = held_out
        self._count = len(data.labels)
        if context.world.device.type == "cpu":
            batch_size = min(batch_size, _CPU_PIXELS // math.prod(reference.input_size[1:]))
        self._batch_size = max(1, batch_size)

        image_values = sum(math.prod(head.shape[1:]) for head in reference.outputs.heads.values())
        scale_images = min(_SCALE_IMAGES, max(4, _SCALE_VALUES // image_values))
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
            if held_out and reference.kind.is_classifier and name == reference.outputs.main:
                self._channels[name] = _less_sure(self._channels[name])
            self._varies |= not torch.allclose(y, y[:1], rtol=1e-5, atol=0)
        self.uncertainty = self._uncertainty(batches[0], retrained=retrained) if held_out else 1.0

    def on(self, context: Context) -> "Comparison":
        """The same comparison for the ranks of ``context``, such as this one alone."""
        moved = copy.copy(self)
        moved._context = context
        return moved

    def _uncertainty(self, tensors: dict[str, Tensor], *, retrained: bool) -> float:
        image_values = sum(x[0].numel() for x in tensors.values())
        factor = max(_STAND_IN, 2 / math.sqrt(max(1, image_values - 1)))
        scores = [int(channels.is_score.sum()) for channels in self._channels.values()]
        may_forget = retrained and not self._reference.kind.is_classifier
        if may_forget and max(scores, default=0) > _CLASSES_SHOWN:
            return factor * _FORGOTTEN
        return factor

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
        if has_labels(self._data) and kind.is_classifier:
            classes = torch.stack((found.main.argmax(1), expected.main.argmax(1)), 1)
            counts["hits"] = classes.cpu() == self._data.labels[list(span), None]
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
        sums, worst = tally = _Tally({}, [])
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
        return _Tally(sums, worst[:_EXAMPLES])

    def _error(self, means: dict[Any, Tensor], names: list[str], **options: float) -> Interval:
        """The channel error of the worst among the tensors of those ``names``."""
        errors = [self._channels[name].error(means["channels", name], **options) for name in names]
        errors.append(torch.zeros(1 + _RESAMPLES).double())
        value, low, high = Interval.of(torch.stack(errors).amax(0))
        return Interval(value, low / self.uncertainty, high * self.uncertainty)

    def _fidelity(
        self, sums: dict[Any, Tensor], means: dict[Any, Tensor], main: list[str]
    ) -> Interval:
        kind = self._reference.kind
        if "kind" not in means or (self._is_held_out and kind.flip_rate):
            # Decisions flip with the error of all logits, and hardly with the worst of a thousand.
            error = (
                self._error(means, main, alone=0) if kind.flip_rate else self._error(means, main)
            )
            return Interval(*map(kind.expected_fidelity, (error.value, error.high, error.low)))
        value, low, high = Interval.of(kind.fidelity(means["kind"]).nan_to_num(100))
        if "trials" in sums:  # a bootstrap cannot foresee a difference that it has not seen
            low = min(low, 100 * 0.1 ** (1 / max(1.0, float(sums["trials"].sum()))))
        best_factor = 1 / (self.uncertainty * kind.harshness) if self._is_held_out else 1.0
        return Interval(value, kind.scaled(low, self.uncertainty), kind.scaled(high, best_factor))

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
        sums, worst = self._tally_of_all_ranks(model)
        means = _bootstrap_means(sums)
        others = [name for name in self._channels if name in self._reference.outputs.others]
        main = [name for name in self._channels if name not in others]
        accuracy = reference_accuracy = None
        if "hits" in sums:
            accuracy, reference_accuracy = (100 * sums["hits"].sum(0) / self._count).tolist()
        return Agreement(
            fidelity=self._fidelity(sums, means, main),
            error=self._error(means, list(self._channels)),
            side_error=self._error(means, others),
            images=self._count,
            responds=self._responds(sums, means, main),
            accuracy=accuracy,
            reference_accuracy=reference_accuracy,
            worst=tuple(example for _, example in worst),
        )
