"""The moments that synthesis aims at: a model's running statistics, or measured ones.

A file of measured ones holds ``<layer>.count``, ``<layer>.mean`` and ``<layer>.var``.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from deepinv.errors import UserError, error_context, setting
from deepinv.files import save_tensors
from deepinv.statistics.layers import has_statistics
from deepinv.statistics.moments import Moments
from deepinv.statistics.recorder import FeatureStatistics

FILE = "moments.safetensors"


def save_moments(moments: Mapping[str, Moments], path: Path) -> None:
    tensors = {
        f"{layer}.{field}": torch.as_tensor(value).cpu().clone()
        for layer, one in moments.items()
        for field, value in one._asdict().items()
    }
    save_tensors(tensors, path)


def load_moments(path: Path) -> dict[str, Moments]:
    """From a file, or from the run folder that holds it."""
    path = path / FILE if path.is_dir() else path
    with error_context(f"cannot read {path}"):
        tensors = load_file(path)
    layers = dict.fromkeys(key.rpartition(".")[0] for key in tensors)
    if not layers or set(tensors) != {f"{k}.{field}" for k in layers for field in Moments._fields}:
        raise UserError(f"{path} does not hold the moments that an inspection saves")
    moments = {}
    for layer in layers:
        count, mean, var = (tensors[f"{layer}.{field}"] for field in Moments._fields)
        if not (mean.isfinite().all() and var.isfinite().all() and (var >= 0).all()):
            raise UserError(f"{path} has moments for {layer} that are not finite, or negative")
        moments[layer] = Moments(int(count), mean, var)
    return moments


Targets = Mapping[str, Moments]


def read_targets(path: Path | None) -> Targets:
    with error_context(setting("statistics_targets")):
        return {} if path is None else load_moments(path)


def check_targets(network: nn.Module, targets: Targets) -> None:
    """Refuse targets that do not fit ``network``, and statistics that cannot be read."""
    try:
        if targets or has_statistics(network):
            FeatureStatistics(network, targets=targets)
    except ValueError as error:
        subject = setting("statistics_targets") if targets else "model"
        raise UserError(f"{subject}: {error}") from error


def target_tensors(targets: Targets) -> dict[str, list[Tensor]]:
    """The entry of ``targets`` among a job's inputs."""
    tensors = [x for _, one in sorted(targets.items()) for x in (one.mean, one.var)]
    return {"statistics_targets": tensors} if targets else {}
