"""The terms of the synthesis loss that need no model, and so see a rank's whole shard."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group
from deepinv.images.noise import GREY


class Shard(NamedTuple):
    """The images, and the views that the model gets. A local sum times ``share`` is a term."""

    images: Tensor
    views: Tensor
    share: float
    group: Group


Prior = Callable[[Shard], Tensor]


def _sum_of_means(x: Tensor) -> Tensor:
    return x.sum() / max(1, math.prod(x.shape[1:]))


def total_variation(shard: Shard) -> Tensor:
    """The mean step between neighbouring pixels, times the root of the image's side.

    The factor is there because a photograph's steps shrink as its resolution grows.
    """
    steps = _sum_of_means(shard.images.diff(dim=2).abs())
    steps = steps + _sum_of_means(shard.images.diff(dim=3).abs())
    return steps * math.prod(shard.images.shape[2:]) ** 0.25 * shard.share


def image_norm(shard: Shard) -> Tensor:
    """The mean squared distance from grey."""
    return _sum_of_means((shard.images - GREY).square()) * shard.share


def published_total_variation(std: Tensor) -> Prior:
    """The Euclidean norm of the whole normalised batch's steps, summed over four directions."""

    def prior(shard: Shard) -> Tensor:
        x = shard.views / std
        diagonals = x[..., 1:, 1:] - x[..., :-1, :-1], x[..., 1:, :-1] - x[..., :-1, 1:]
        squares = [steps.square().sum() for steps in (x.diff(dim=2), x.diff(dim=3), *diagonals)]
        return gather(torch.stack(squares), shard.group).sum(0).clamp(min=1e-30).sqrt().sum()

    return prior


def published_image_norm(mean: Tensor, std: Tensor) -> Prior:
    """The mean Euclidean norm of the normalised images."""
    return lambda shard: ((shard.views - mean) / std).flatten(1).norm(dim=1).sum() * shard.share
