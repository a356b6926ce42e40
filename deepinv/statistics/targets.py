"""The moments that synthesis aims at: a model's running statistics, or measured ones."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from deepinv.errors import UserError, error_context, setting
from deepinv.statistics.layers import has_statistics
from deepinv.statistics.moments import Moments
from deepinv.statistics.moments_file import load_moments
from deepinv.statistics.recorder import FeatureStatistics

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
        raise UserError(
            f"{setting('statistics_targets') if targets else 'model'}: {error}"
        ) from error


def target_tensors(targets: Targets) -> dict[str, list[Tensor]]:
    """The entry of ``targets`` among a job's inputs."""
    tensors = [x for _, one in sorted(targets.items()) for x in (one.mean, one.var)]
    return {"statistics_targets": tensors} if targets else {}
