"""The terms of the synthesis loss that need no model, and so see all of a rank's images."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.images.noise import GREY
from deepinv.synthesis.stack import Stack


class Rendered(NamedTuple):
    """This rank's images of a ``stack``, and the views of them that the model gets."""

    images: Tensor
    views: Tensor
    stack: Stack

    @property
    def share(self) -> float:
        """The factor that turns a sum over these images into this rank's share of the mean."""
        return self.stack.ranks.share(self.stack.total)


ImagePrior = Callable[[Rendered], Tensor]


def _sum_of_means(x: Tensor) -> Tensor:
    return x.sum() / max(1, math.prod(x.shape[1:]))


def total_variation(rendered: Rendered) -> Tensor:
    """The mean step between neighbouring pixels, times the root of the image's side.

    The factor is there because a photograph's steps shrink as its resolution grows.
    """
    images = rendered.images
    steps = _sum_of_means(images.diff(dim=2).abs()) + _sum_of_means(images.diff(dim=3).abs())
    root_of_side = (images.shape[2] * images.shape[3]) ** (1 / 4)
    return steps * root_of_side * rendered.share


def image_norm(rendered: Rendered) -> Tensor:
    """The mean squared distance from grey."""
    return _sum_of_means((rendered.images - GREY).square()) * rendered.share


def published_total_variation(std: Tensor) -> ImagePrior:
    """The Euclidean norm of a whole normalised group's steps, summed over four directions."""

    def prior(rendered: Rendered) -> Tensor:
        x, stack = rendered.views / std, rendered.stack
        diagonals = x[..., 1:, 1:] - x[..., :-1, :-1], x[..., 1:, :-1] - x[..., :-1, 1:]
        directions = x.diff(dim=2), x.diff(dim=3), *diagonals
        by_image = torch.stack([steps.square().sum((1, 2, 3)) for steps in directions], 1)
        by_group = x.new_zeros(len(stack.groups), len(directions))
        by_group = by_group.index_add(0, stack.group_of_each_image(x.device), by_image)
        norms = gather(by_group, stack.ranks).sum(0).clamp(min=1e-30).sqrt().sum(1)
        return (norms * stack.group_sizes(norms)).sum() / stack.total

    return prior


def published_image_norm(mean: Tensor, std: Tensor) -> ImagePrior:
    """The mean Euclidean norm of the normalised images."""

    def prior(rendered: Rendered) -> Tensor:
        return ((rendered.views - mean) / std).flatten(1).norm(dim=1).sum() * rendered.share

    return prior
