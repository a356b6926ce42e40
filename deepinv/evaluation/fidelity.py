"""Fidelity: how closely a compressed model agrees with its original, from 0 to 100."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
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
_SCALE_IMAGES, _SCALE_VALUES = 32, 2**26  # at most so many give the channels their scales
_BUCKETS, _RESAMPLES, _TAIL = 64, 200, 0.05
_EXAMPLES = 4
_STAND_IN, _FORGOTTEN, _CLASSES_SHOWN = 1.12, 2.0, 32


class Interval(NamedTuple):
    """A measured ``value``, and the range in which the true one lies nine times in ten."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Tensor) -> "Interval":
        """From the measured value, followed by those of a bootstrap."""
        value, ordered, tail = float(values[0]), values[1:].sort().values, int(_TAIL * _RESAMPLES)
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


def _answer(model: ModelBase, images: Tensor) -> _Answer:
    output = model.run(images)
    return _Answer(model.outputs.read(output), model.outputs.compared(output))


def _less_sure(logits: Channels) -> Channels:
    """With few classes, refined images drive the logits further apart than real ones do.

    That would flatter the error, so their variance is limited, though to no less than a sixteenth.
    """
    most = (logits.variance / 16).clamp(min=4 * len(logits.variance))
    return replace(logits, variance=logits.variance.minimum(most))


class Comparison:
    """Compares models with ``reference`` on ``data``. Every rank must make the same calls.

    On images that are ``held_back`` synthetic ones, the fidelity is an estimate of the real one.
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
        held_back: bool = False,
        retrained: bool = False,
    ) -> None:
        self._reference, self._data, self._context = reference, data, context
        self._is_held_back, self._count = held_back, len(data.labels)
        if context.world.device.type == "cpu":
            batch_size = min(batch_size, _CPU_PIXELS // math.prod(reference.input_size[1:]))
        self._size = max(1, batch_size)
        values = sum(math.prod(head.shape[1:]) for head in reference.outputs.heads.values())
        most = min(_SCALE_IMAGES, max(4, _SCALE_VALUES // values))
        chosen = range(0, self._count, -(-self._count // most))
        with context.world.sync_errors(), frozen(reference), oom_hint(setting("eval_batch_size")):
            answers = {
                span: _answer(reference, context.precision.from_uint8(data.read(span)))
                for span in self._split(chosen)
            }
        self._known, self._channels, self._varies = answers, {}, False
        for name in next(iter(answers.values())).tensors:
            y = torch.cat([one.tensors[name] for one in answers.values()])
            self._channels[name] = Channels.of(y)
            if held_back and reference.kind.is_classifier and name == reference.outputs.main:
                self._channels[name] = _less_sure(self._channels[name])
            self._varies |= not torch.allclose(y, y[:1], 1e-5, 0)
        each = sum(x[0].numel() for x in next(iter(answers.values())).tensors.values())
        factor = max(_STAND_IN, 2 / math.sqrt(max(1, each - 1)))
        scores = max((int(one.is_score.sum()) for one in self._channels.values()), default=0)
        if retrained and scores > _CLASSES_SHOWN and not reference.kind.is_classifier:
            factor *= _FORGOTTEN
        self.uncertainty = factor if held_back else 1.0

    def _split(self, indices: range) -> Iterator[range]:
        return (indices[k : k + self._size] for k in range(0, len(indices), self._size))

    def _tally(self, model: ModelBase) -> tuple[dict[Any, Tensor], list[Any]]:
        """This rank's counts, summed into a few buckets of images, and its worst examples."""
        kind, group = self._reference.kind, self._context.group
        sums: dict[Any, Any] = defaultdict(int)
        worst: list[tuple[tuple[float, float, int], Example]] = []
        for span in list(self._split(range(self._count)))[group.rank :: group.size]:
            images = self._context.precision.from_uint8(pixels := self._data.read(span))
            own = _answer(model, images)
            expected = self._known.get(span) or _answer(self._reference, images)
            counts: dict[Any, Tensor] = {
                ("channels", name): self._channels[name].counts(x, expected.tensors[name])
                for name, x in own.tensors.items()
            }
            errors = torch.stack([self._channels[k].error(v).cpu() for (_, k), v in counts.items()])
            fidelities = torch.zeros(len(span))
            if (agreement := kind.agreement(own.main, expected.main)) is not None:
                fidelities = kind.fidelity(agreement.double())
                counts |= {"kind": agreement, "responses": ~fidelities.isnan()}
                if not agreement.is_floating_point():
                    counts["trials"] = agreement[..., 1].reshape(len(span), -1).sum(1)
            if has_labels(self._data) and kind.is_classifier:
                chosen = torch.stack((own.main.argmax(1), expected.main.argmax(1)), 1)
                counts["hits"] = chosen.cpu() == self._data.labels[list(span), None]
            for key, one in (counts | {"images": torch.ones(len(span))}).items():
                empty = torch.zeros(min(_BUCKETS, self._count), *one.shape[1:], dtype=torch.float64)
                buckets = torch.tensor(span) % _BUCKETS
                sums[key] = sums[key] + empty.index_add(0, buckets, one.cpu().double())
            ranks = zip(
                fidelities.nan_to_num(100).tolist(), (-errors.sum(0)).tolist(), span, strict=True
            )
            for rank in sorted(ranks)[:_EXAMPLES] if isinstance(own.main, Tensor) else ():
                row = rank[2] - span.start
                before, after = (kind.shown(one.main[row].cpu()) for one in (expected, own))
                if before is not None and after is not None:
                    worst.append((rank, Example(pixels[row].clone(), before, after)))
            worst = sorted(worst, key=lambda one: one[0])[:_EXAMPLES]
        return dict(sums), worst

    @torch.no_grad()
    def __call__(self, model: ModelBase) -> Agreement:
        world, reference, count = self._context.world, self._reference, self._count
        with (
            world.sync_errors(),
            frozen(model),
            frozen(reference),
            oom_hint(setting("eval_batch_size")),
        ):
            tally = self._tally(model)
        ranks = all_gather_objects(tally, world.host_group)
        sums: dict[Any, Any] = {k: sum(own.get(k, 0) for own, _ in ranks) for k in ranks[0][0]}
        buckets = len(sums["images"])
        draws = RngKey(0).generator().multinomial(buckets, [1 / buckets] * buckets, _RESAMPLES)
        weights = torch.cat((torch.ones(1, buckets), torch.from_numpy(draws))).double()
        weights /= (weights @ sums["images"])[:, None]
        means = {key: torch.tensordot(weights, one, 1) for key, one in sums.items()}

        names = [key[1] for key in means if isinstance(key, tuple)]
        others = [name for name in names if name in reference.outputs.others]
        main = [name for name in names if name not in others]
        kind, factor = reference.kind, self.uncertainty

        def error_of(chosen: list[str], **options: float) -> Interval:
            rows = [self._channels[k].error(means["channels", k], **options) for k in chosen]
            rows.append(torch.zeros(len(weights)).double())
            value, low, high = Interval.of(torch.stack(rows).amax(0))
            return Interval(value, low / factor, high * factor)

        if "kind" in means and not (self._is_held_back and kind.flip_rate):
            value, low, high = Interval.of(kind.fidelity(means["kind"]).nan_to_num(100))
            if "trials" in sums:  # a bootstrap cannot foresee a difference that it has not seen
                low = min(low, 100 * 0.1 ** (1 / max(1.0, float(sums["trials"].sum()))))
            least = 1 / (factor * kind.harshness) if self._is_held_back else 1.0
            fidelity = Interval(value, kind.scaled(low, factor), kind.scaled(high, least))
        else:
            # Decisions flip with the error of all logits, and hardly with the worst of a thousand.
            error = error_of(main, alone=0) if kind.flip_rate else error_of(main)
            fidelity = Interval(*map(kind.expected_fidelity, (error.value, error.high, error.low)))
        if "kind" in means and not kind.is_classifier:
            responds = float(sums["responses"].sum()) >= min(count / 8, 8)
        else:
            responds = True
        if "kind" not in means:
            responds = all(self._channels[k].responds(means["channels", k][0]) for k in main)
        hits = (100 * sums["hits"].sum(0) / count).tolist() if "hits" in sums else (None, None)
        worst = sorted((one for _, own in ranks for one in own), key=lambda one: one[0])
        return Agreement(
            fidelity,
            error_of(names),
            error_of(others),
            count,
            responds and (self._varies or not self._is_held_back),
            hits[0],
            hits[1],
            tuple(example for _, example in worst[:_EXAMPLES]),
        )
