"""The channel error: a measure of two outputs' difference that needs no guess at their meaning.

Each channel is compared on its own scale, so that boxes in pixels cannot hide scores from 0 to 1.
An error of 0 is a perfect match, and one of 1 is as bad as ignoring the images.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deepinv.modules.channels import upcast

LARGEST_ERROR = 1e9  # stands for an error that is not finite, which JSON cannot hold
_HIGH = 0.03  # scores are compared where either is above this
_FAINT = 0.1**2  # a channel of scores counts fully if its squares add up to more, for each image
_ALONE = 0.5  # a single channel's error is noisier than a group's, and counts this much
_FEWEST_ANCHORS = 100  # that a stride of 32 leaves of 320 pixels
_ANCHORS_PER_VALUE = 8  # a list of anchors is at least so many times as long as it is wide
_LEAST_SCALE = 0.01  # a channel that hardly varies is measured against this share of its size


def with_floor(variance: Tensor, squares: Tensor, least: float = _LEAST_SCALE) -> Tensor:
    """``variance``, with no scale below the share ``least`` of a size, or of 1 if that is smaller.

    ``squares`` are the squared sizes.
    """
    return variance.maximum(least**2 * squares.clamp(max=1) + 1e-8 * squares + 1e-20)


def worst_error(of_group: Tensor, of_each: Tensor) -> Tensor:
    """The error of a group or of its worst channel, from their squares. Channels come last."""
    return torch.maximum(_ALONE**2 * of_each.amax(-1), of_group).sqrt()


def _along(x: Tensor, axis: int) -> Tensor:
    """As (images, channels, positions)."""
    x = upcast(x)[:, None] if x.ndim == 1 else upcast(x).movedim(axis, 1)
    return x.reshape(*x.shape[:2], x.shape[2:].numel())


def _is_list_of_anchors(x: Tensor) -> bool:
    """Whether it is (images, places, a few values). Places differ in size too, but by chance."""
    return x.ndim == 3 and x.shape[1] >= max(_FEWEST_ANCHORS, _ANCHORS_PER_VALUE * x.shape[2])


@dataclass(frozen=True, eq=False)
class Channels:
    """The channels of one output tensor: their ``axis``, and each one's scale.

    ``variance`` is that between images. A channel ``is_score`` if it lies between 0 and 1, and is
    nearly always low.
    """

    axis: int
    variance: Tensor
    is_score: Tensor

    @classmethod
    def of(cls, reference: Tensor, least: float = _LEAST_SCALE) -> "Channels":
        """From the original's output for some images.

        The axis is the one along which sizes differ most, so a wrong choice hides nothing.
        ``least`` is the floor of the scales, as in ``with_floor``.
        """
        y = upcast(reference.detach()).nan_to_num(0, 0, 0)

        def unevenness(axis: int) -> float:
            sizes = _along(y, axis).square().mean((0, 2)).clamp(min=1e-12)
            return float(sizes.max() / sizes.min())

        axis = 2 if _is_list_of_anchors(y) else max(range(1, y.ndim), key=unevenness, default=1)
        y = _along(y, axis)
        is_bounded = (y.amin((0, 2)) >= 0) & (y.amax((0, 2)) <= 1)
        if y[:, 0].numel() < 8:  # so few values may lie there by chance
            is_bounded = is_bounded & is_bounded.all()
        is_score = is_bounded & (y.mean((0, 2)) < 0.1)
        squares = y.square().mean((0, 2))
        variance = y.var(0).mean(1) if len(y) > 1 else squares
        # A variance from few images may be low by chance, so like channels share theirs.
        usual = variance[~is_score].median().nan_to_num(0)
        freedom = max(1, (len(y) - 1) * y.shape[2])
        reach = max(10, (1000 * y.shape[1]) ** (2 / freedom))
        variance = torch.where(reach * variance > usual, variance.maximum(usual), variance)
        return cls(axis, with_floor(variance, squares, least).cpu(), is_score.cpu())

    def counts(self, output: Tensor, reference: Tensor) -> Tensor:
        """For each image and channel, the squared error and the squared size that it is against."""
        x, y = _along(output, self.axis), _along(reference, self.axis)
        is_masked = y.isinf() & (x == y)
        x, y = x.masked_fill(is_masked, 0), y.masked_fill(is_masked, 0)
        squares = (x - y).square()
        error = squares.mean(2) / self.variance.to(x)
        counts = torch.stack((error, torch.ones_like(error)), 2)
        if not self.is_score.any():
            return counts
        higher = x.detach().abs().maximum(y.detach())
        is_high = higher > _HIGH
        scores = torch.stack(((squares * is_high).sum(2), (higher.square() * is_high).sum(2)), 2)
        return torch.where(self.is_score.to(x.device)[:, None], scores, counts)

    def _squared_errors(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Those of each channel, and of two groups: the scores and the rest."""
        is_score = self.is_score.to(counts.device)
        errors, shares = (counts / (counts[..., 1:] + _FAINT * is_score[:, None])).unbind(-1)
        groups = [
            (errors * members).sum(-1) / (shares.detach() * members).sum(-1).clamp(min=1)
            for members in (is_score, ~is_score)
        ]
        return errors, torch.stack(groups, -1)

    def error(self, counts: Tensor) -> Tensor:
        """That of the worst group or channel, from the mean of ``counts`` over the images."""
        each, groups = self._squared_errors(counts)
        return worst_error(groups.amax(-1), each).nan_to_num(torch.inf, torch.inf)

    def responds(self, counts: Tensor) -> bool:
        """Whether some score was high, if there are scores. Otherwise lost ones would not show."""
        return not self.is_score.any() or bool(counts[self.is_score, 1].sum() > _FAINT / 4)

    def loss(self, output: Tensor, reference: Tensor) -> Tensor:
        """Each image's squared error, summed over the groups."""
        return self._squared_errors(self.counts(output, reference))[1].sum(-1)

    def weights(self, reference: Tensor) -> Tensor:
        """Factors ``w`` such that a small change ``d`` has the loss ``sum((w * d) ** 2)``."""
        y = _along(reference.detach(), self.axis)
        is_score, variance = self.is_score.to(y.device)[:, None], self.variance.to(y)[:, None]
        sizes = self.counts(reference.detach(), reference.detach())[..., 1:]
        active = (is_score * sizes / (sizes + _FAINT)).sum(1, keepdim=True).clamp(min=1)
        plain = 1 / (variance * y.shape[2] * (~is_score).sum().clamp(min=1))
        squares = torch.where(is_score, (y > _HIGH) / (sizes + _FAINT) / active, plain)
        if reference.ndim == 1:
            return squares.sqrt().flatten()
        return squares.sqrt().reshape(reference.movedim(self.axis, 1).shape).movedim(1, self.axis)


def fidelity_of_error(error: float) -> float:
    """The fidelity at a channel ``error``, for an output that has no measure of its own."""
    return 100 * max(0.0, 1 - error)


def channel_error(outputs: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """The worst among the float tensors of one batch, on the scales of ``reference``."""
    errors = [0.0]
    for x, y in zip(outputs, reference, strict=True):
        if y.is_floating_point() and y.numel():
            if x.shape != y.shape:
                return torch.inf
            x, y = torch.atleast_1d(x.detach().to(y.device), y.detach())
            channels = Channels.of(y)
            errors.append(float(channels.error(channels.counts(x, y).mean(0))))
    return max(errors)
