"""The weights and the preprocessing that statistics were measured with."""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepinv.modules.copies import named_layers
from deepinv.torch_internals import saved_tensors

Preprocessing = Mapping[str, Any]

_SAMPLED = 4096  # values of a tensor. Training moves nearly all of them.
_FORMATS = torch.bfloat16, torch.float16  # a cast to either, or to a wider one, keeps a checksum
_TOLERANCE = 1e-4  # relative, so that 1 / 255 equals 0.0039216


def _checksums(weight: Tensor) -> list[int]:
    step = max(weight.numel() // _SAMPLED, 1) | 1  # odd, so that it visits every column
    values = weight.detach().flatten()[::step].cpu().float()
    shape = zlib.crc32(repr(tuple(weight.shape)).encode())
    rounded = (values.to(dtype).contiguous().view(torch.int16) for dtype in _FORMATS)
    return [zlib.crc32(bits.numpy().tobytes(), shape) for bits in rounded]


def _weights(model: nn.Module) -> dict[str, list[int]]:
    """Checksums by name. Sharded and lazy tensors have none, since their values are not here."""
    return {
        f"{prefix}.{name}" if prefix else name: _checksums(x)
        for prefix, module in named_layers(model)
        for name, x in saved_tensors(module).items()
        if type(x) in (Tensor, nn.Parameter) and x.is_floating_point() and not x.is_meta
    }


def as_json(preprocessing: Preprocessing | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return value.tolist()
        raise ValueError(
            f"preprocessing may hold numbers, strings and lists, not a {type(value).__name__}"
        )

    if not isinstance(preprocessing, Mapping | None):
        raise ValueError(
            "preprocessing must be a dict that describes it, such as {'mean': 0.5, 'std': 0.25}"
        )
    return json.loads(json.dumps(dict(preprocessing or {}), default=plain))


def _are_equal(left: Any, right: Any) -> bool:
    """One number stands for the same number in every channel."""
    left, right = (x if isinstance(x, list) else [x] for x in (left, right))
    if len(left) == 1 or len(right) == 1:
        pairs = [(a, b) for a in left for b in right]
    elif len(left) == len(right):
        pairs = list(zip(left, right, strict=True))
    else:
        return False
    return all(_are_equal_items(a, b) for a, b in pairs) and bool(left) == bool(right)


def _are_equal_items(left: Any, right: Any) -> bool:
    if isinstance(left, list) or isinstance(right, list):
        return _are_equal(left, right)
    if isinstance(left, int | float) and isinstance(right, int | float):
        return math.isclose(left, right, rel_tol=_TOLERANCE)
    return left == right


@dataclass(frozen=True)
class Origin:
    """What is known of a measurement. Two origins are compared in what both of them know."""

    weights: dict[str, list[int]] = field(default_factory=dict)
    preprocessing: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, preprocessing: Preprocessing | None = None) -> "Origin":
        return cls(_weights(model), as_json(preprocessing))

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def difference(self, other: "Origin") -> str | None:
        """In words that follow "measured with", or ``None`` if there is none."""
        changes = [
            f"{key} was {value}, and is now {other.preprocessing[key]}"
            for key, value in self.preprocessing.items()
            if key in other.preprocessing and not _are_equal(value, other.preprocessing[key])
        ]
        if changes:
            return f"other preprocessing: {'; '.join(changes)}"
        shared = [name for name in self.weights if name in other.weights]
        if self.weights and other.weights and not shared:
            return f"other weights: there is no {next(iter(self.weights))!r} now"
        changed = [x for x in shared if set(self.weights[x]).isdisjoint(other.weights[x])]
        if changed:
            return (
                f"other weights: {len(changed)} of {len(shared)} tensors differ, the first being "
                f"{changed[0]!r}"
            )
        return None

    def shared_with(self, other: "Origin") -> "Origin":
        """What is known of both measurements, where they do not differ."""
        return Origin(
            {name: x for name, x in self.weights.items() if name in other.weights},
            {key: x for key, x in self.preprocessing.items() if key in other.preprocessing},
        )
