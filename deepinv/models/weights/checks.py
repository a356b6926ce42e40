"""Name the tensor that makes a network useless, before a job blames something else."""

from torch import nn

from deepinv.errors import UserError
from deepinv.statistics.layers import Layer, has_running_statistics, running_statistics

_ADVICE = "Its weights are damaged, or its training diverged"


def check_statistics(role: str, network: nn.Module) -> None:
    """Refuse running statistics that no data can have."""
    for name, module in network.named_modules():
        if not has_running_statistics(module):
            continue
        mean, var = running_statistics(module)
        for key, values in (("running_mean", mean), ("running_var", var)):
            if not values.isfinite().all():
                raise UserError(f"{role}: {name}.{key} is not finite. {_ADVICE}")
        if (lowest := float(var.min())) <= -Layer(name, module).eps:
            raise UserError(f"{role}: {name}.running_var is negative ({lowest:.3g}). {_ADVICE}")


def check_weights(role: str, network: nn.Module, *, has_finite_output: bool) -> None:
    """Refuse NaN weights. Masks hold infinities by design, so those count only if they do harm."""
    for name, weight in network.named_parameters():
        if weight.isnan().any() or not (has_finite_output or weight.isfinite().all()):
            raise UserError(f"{role}: {name} is not finite. {_ADVICE}")
    for name, buffer in () if has_finite_output else network.named_buffers():
        if buffer.isnan().any():
            raise UserError(f"{role}: {name} is not finite. {_ADVICE}")
