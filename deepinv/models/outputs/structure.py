"""The tensors in whatever a network returns: tuples, lists, dicts and objects, at any depth."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from deepinv.modules.channels import upcast
from deepinv.modules.outputs import Output


def _parts(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return getattr(output, "__dict__", {})


def named_tensors(output: Any) -> dict[str, Tensor]:
    """In order, by paths such as ``maps.0``. A bare tensor has an empty name."""
    if isinstance(output, Tensor):
        return {"": output}
    return {
        f"{key}.{name}" if name else str(key): tensor
        for key, part in _parts(output).items()
        for name, tensor in named_tensors(part).items()
    }


def plain_tree(output: Any) -> Output:
    """``output`` in plain dicts, lists and tuples, with ``None`` for anything but a tensor."""
    if isinstance(output, Tensor):
        return output
    parts = {key: plain_tree(part) for key, part in _parts(output).items()}
    if isinstance(output, tuple | list):
        return (list if isinstance(output, list) else tuple)(parts.values())
    return parts or None


def with_tensors(output: Any, tensors: Mapping[str, Tensor]) -> Any:
    """A copy of ``output`` that holds ``tensors`` by name, and ``None`` for those not given."""
    places = {name: id(x) for name, x in named_tensors(output).items()}
    swaps = dict.fromkeys(places.values()) | {places[name]: x for name, x in tensors.items()}
    return copy.deepcopy(output, swaps)


def main_tensor(output: Any, names: Sequence[str] = ("logits",)) -> Tensor | None:
    """The tensor of an output that has one of ``names``, is alone in a dict, or is first."""
    for name in names:
        found = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(found, Tensor):
            return found
    if isinstance(output, Mapping) and len(output) == 1:
        output = next(iter(output.values()))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def is_alone(output: Any) -> bool:
    return len(named_tensors(output)) == 1


def rows(x: Tensor) -> Tensor:
    """Each image's values, in at least float32."""
    return upcast(x).flatten(1) if x.ndim > 1 else upcast(x)[:, None]
