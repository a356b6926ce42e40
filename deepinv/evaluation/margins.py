"""How many of a model's answers an error in its logits would flip on real images.

An answer flips when the error is larger than the *margin* by which it won. The error is about the
same on synthetic images as on real ones, so what sets models apart is how often their margins are
small. Those are measured on drawn images that no optimisation has touched. Real images lie further
from a tie, by a factor that can only be estimated: the *clearance*.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from deepinv.evaluation.intervals import Interval
from deepinv.execution.context import Context
from deepinv.images.drawing import drawn_images
from deepinv.images.tone import Tone
from deepinv.models.checks import has_usable_statistics
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.head import centred
from deepinv.models.outputs.kind import OutputKind
from deepinv.modules.copies import frozen
from deepinv.modules.watching import watching
from deepinv.statistics.layers import has_running_statistics, running_buffers

_FEWEST_DRAWINGS = 32
_MOST_DRAWINGS = 256
_TOTAL_PIXELS = 3 * 2**20  # in all drawings, as far as those limits allow
_TOTAL_LOGITS = 2**24  # and in their outputs
_BATCH_PIXELS = 2**19
_LEADERS = 128  # the options of a choice that are followed: those with the highest logits
_PAIRED_VALUES = 2**24  # in all pairs of an error and a margin
_COUNTED_SHARE = 0.15  # fewer flips than this are too few to count, and are extrapolated

# The clearance. Its terms were set on the models of benchmarks/compare_verdicts.py.
_CLEARANCE_OF_OPTIONS = 0.1  # for each nat in the logarithm of their number
_CLEARANCE_OF_EVIDENCE = 4.2  # for each squared nat of evidence, times the unseen share
_LARGEST_CLEARANCE = 6.0
_LARGEST_CLEARANCE_WITH_BIAS = 3.5  # the drawings' liking for some classes widens their margins too
_USUAL_UNSEEN_SHARE = 0.2  # for a model without BatchNorm
_CLEARANCE_BELOW = 1.8  # the true clearance is seldom so many times smaller
_CLEARANCE_ABOVE = 3.0  # or so many times larger, as for a task that is easy
_LEAST_DOUBT = 1.25  # in points: rare flips differ by about so much between sets of real images


def _leaders(choices: Tensor) -> torch.return_types.topk:
    return choices.topk(min(_LEADERS, choices.shape[-1]))


def _at_most(count: int, rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / max(1, count))]


def _errors(found: Tensor, expected: Tensor, kind: OutputKind) -> Tensor | None:
    """The errors of the ``expected`` leaders, or none if nothing of the original is left.

    Shrinking all logits alike flips nothing, so ``found`` is first brought to the original's scale.
    """
    found, expected = (x.double().nan_to_num(0, 0, 0) for x in (found, expected))
    x, y = (centred(kind.choices(kind.without_bias(output)), -1) for output in (found, expected))
    gain = (x * y).sum() / y.square().sum() if y.any() else 1.0
    if not gain > 0:
        return None
    leaders = _leaders(kind.choices(expected))
    return kind.choices(found).gather(-1, leaders.indices) / gain - leaders.values


def _unmasked(logits: Tensor) -> Tensor:
    """Which options can win, unlike a class whose logit the model fixes below all others."""
    rows = logits.flatten(0, -2)
    varies = (rows != rows[0]).any(0)
    if varies.sum() < 2:
        return torch.ones_like(varies)
    return varies | (rows[0] >= rows[:, varies].min())


def _logits_and_unseen_share(model: ImageModel, batches: Iterable[Tensor]) -> tuple[Tensor, float]:
    """The latter is the share of the variance in the last BatchNorm of a map that they lack."""
    norms = {k: v for k, v in model.network.named_modules() if has_running_statistics(v)}
    latest: list[Tensor] = []  # a batch's variances at the last such layer, over the running ones

    def measure(name: str, x: Tensor, _: Tensor) -> None:
        running = running_buffers(norms[name])[1].flatten()
        if x.ndim == 4 and x.shape[1] == len(running):
            latest[:] = [x.float().var((0, 2, 3)) / running]

    outputs, variances = [], []
    with frozen(model), watching(norms, measure):
        for images in batches:
            outputs.append(model.outputs.read(model.run(images)).float().cpu())
            variances += latest
    unseen_share = _USUAL_UNSEEN_SHARE
    if variances and has_usable_statistics(model.network):
        unseen_share = max(0.0, 1 - float(torch.stack(variances).mean(0).nanmedian()))
    return torch.cat(outputs), unseen_share


def _clearance(choices: Tensor, unseen_share: float) -> float:
    """How many times further from a tie real images are than the drawings with these logits.

    A weak or overfitted model responds to drawings as it does to real images. A strong one has
    features that only real images excite, which shows as an ``unseen_share`` of the variance in its
    last BatchNorm. The more evidence its logits carry, the more those features add to a margin.
    Many options raise it too, since a drawing is then near a tie between some two of them.
    """
    log_options = math.log(choices.shape[-1])
    entropy = float(torch.special.entr(choices.softmax(-1)).sum(-1).mean())
    evidence = log_options - entropy
    clearance = 1 + _CLEARANCE_OF_OPTIONS * log_options
    return clearance + _CLEARANCE_OF_EVIDENCE * evidence**2 * unseen_share


@dataclass(frozen=True, eq=False)
class Margins:
    """An original's margins on drawn images, and its ``clearance``.

    ``leaders`` has its highest logits in falling order, as (drawings, steps, leaders). They are
    among its ``options``, which mark the classes that it does not mask.
    """

    kind: OutputKind
    leaders: Tensor
    clearance: float
    options: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, model: ImageModel, tone: Tone | None, context: Context) -> "Margins":
        """Measured on this rank alone, for a model whose kind ``has_choices``."""
        pixels = math.prod(model.input_size[1:])
        logits = sum(math.prod(head.shape[1:]) for head in model.outputs.heads.values())
        count = min(_TOTAL_PIXELS // pixels, _TOTAL_LOGITS // logits, _MOST_DRAWINGS)
        count = max(count, _FEWEST_DRAWINGS)
        drawings = drawn_images(model.input_size, context.rng.at("margins"), slice(0, count))
        if tone is not None:
            drawings = tone(drawings)
        batches = drawings.tensor_split(min(count, math.ceil(count * pixels / _BATCH_PIXELS)))
        output, unseen_share = _logits_and_unseen_share(
            model, map(context.precision.place, batches)
        )
        options = _unmasked(output)
        output = output[..., options].nan_to_num()
        # Drawings may all go to one of a few classes, far from any tie. Among more classes than
        # there are drawings, those that they favour are simply what they show.
        if output.shape[-1] > _MOST_DRAWINGS:
            choices, largest = model.kind.choices(output), _LARGEST_CLEARANCE_WITH_BIAS
        else:
            choices, largest = (
                model.kind.choices(model.kind.without_bias(output)),
                _LARGEST_CLEARANCE,
            )
        clearance = min(_clearance(choices, unseen_share), largest)
        return cls(model.kind, _leaders(choices).values, clearance, options)

    def fidelity(self, found: Tensor, expected: Tensor, uncertainty: float) -> Interval:
        """The percentage of real answers that stay. The error may be off by ``uncertainty``."""
        worst, best = uncertainty * _CLEARANCE_BELOW, 1 / (uncertainty * _CLEARANCE_ABOVE)
        shares = self.flips(found, expected, [1, worst, best])
        value, low, high = (round(100 * (1 - share), 4) for share in shares)
        if value == 100:
            return Interval(value, low, high)
        low, high = min(low, value - _LEAST_DOUBT), max(high, value + _LEAST_DOUBT)
        return Interval(value, max(0.0, low), min(100.0, high))

    def flips(self, found: Tensor, expected: Tensor, factors: list[float]) -> list[float]:
        """The share of real answers that flip, if the error is each of ``factors`` times as large.

        The error is that between two outputs for the same images, of which the original's is
        ``expected``.
        """
        errors = _errors(found[..., self.options], expected[..., self.options], self.kind)
        return [1.0] * len(factors) if errors is None else self._flips_by(errors, factors)

    def flips_of_noise(self, deviation: float) -> float:
        """The share of real answers that flip if noise of that ``deviation`` joins each logit."""
        noise = torch.randn(self.leaders.shape, generator=torch.Generator().manual_seed(0))
        return self._flips_by(deviation * noise, [1])[0]

    def _flips_by(self, errors: Tensor, factors: list[float]) -> list[float]:
        """Each row of ``errors`` is tried on each row of the leaders."""
        pushes = errors[..., 1:] - errors[..., :1]  # of each rival, towards the winner
        if pushes.shape[-1] == 1:  # between two options, the same error may meet either winner
            pushes = torch.cat((pushes, -pushes))
        rows = math.isqrt(_PAIRED_VALUES // self.leaders[0].numel())
        leaders = _at_most(rows, self.leaders).double()
        margins = self.clearance * (leaders[..., :1] - leaders[..., 1:]).clamp(min=1e-12)
        # An answer flips if any rival, at any step, is pushed by more than its margin.
        reaches = torch.cat([(push / margins).amax((1, 2)) for push in _at_most(rows, pushes)])
        rare_reach = float(reaches.quantile(1 - _COUNTED_SHARE, interpolation="lower"))
        shares = []
        for factor in factors:
            if factor * rare_reach < 1:  # near a tie, flips are proportional to the error
                shares.append(_COUNTED_SHARE * factor * max(0.0, rare_reach))
            else:
                shares.append(float((factor * reaches >= 1).double().mean()))
        return shares
