"""Check a tangent against the input or the parameters that it perturbs."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from deepinv.modules.copies import named_weights

Tangent = Tensor | Mapping[str, Tensor] | Sequence[Tensor]


def matched(tangent: Tensor, point: Tensor, what: str) -> Tensor:
    """``tangent`` on the device and in the dtype of ``point``."""
    if not isinstance(tangent, Tensor):
        raise TypeError(f"the tangent of {what} must be a tensor, not {type(tangent).__name__}")
    if not point.is_floating_point():
        raise ValueError(f"{what} has dtype {point.dtype}, so it cannot have a tangent")
    if tangent.shape != point.shape:
        raise ValueError(
            f"the tangent has shape {tuple(tangent.shape)}, but {what} has {tuple(point.shape)}"
        )
    return tangent.to(point)


def by_parameter_name(
    model: nn.Module, tangent: Mapping[str, Tensor] | Sequence[Tensor]
) -> dict[str, Tensor]:
    """A direction in parameter space, with one entry for each parameter that it moves."""
    weights = named_weights(model)
    first_names: dict[int, str] = {}
    for name, weight in weights.items():
        first_names.setdefault(id(weight), name)
    if not isinstance(tangent, Mapping):
        tangent = list(tangent)
        if len(tangent) != len(first_names):
            raise ValueError(
                f"the tangent has {len(tangent)} tensors, "
                f"but the model has {len(first_names)} parameters"
            )
        tangent = dict(zip(first_names.values(), tangent, strict=True))
    if unknown := [name for name in tangent if name not in weights]:
        raise ValueError(
            f"the tangent names unknown parameters {unknown}. Names carry no wrapper prefix"
        )
    directions: dict[str, Tensor] = {}
    for name, direction in tangent.items():
        first = first_names[id(weights[name])]
        direction = matched(direction, weights[name], f"parameter {name!r}")
        if first in directions and not directions[first].equal(direction):
            raise ValueError(f"{name!r} is tied to {first!r}, but their tangents differ")
        directions[first] = direction
    return directions
