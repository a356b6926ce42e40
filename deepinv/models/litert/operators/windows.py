"""The window that a convolution or a pool slides over a map, and its padding."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from deepinv.models.litert.operators.call import Call, Untranslatable
from deepinv.models.litert.operators.movement import padded
from deepinv.models.litert.values import NHWC, Value

Pads = tuple[tuple[int, int], ...]  # before and after the height, and the same for the width


def as_map(x: Value) -> Value:
    """``x`` with a height and a width. A sequence becomes a map of one row."""
    if x.rank not in (3, 4):
        raise Untranslatable(f"over {x.rank - 2} axes")
    return x.reshaped((*x.shape[:2], *(1, *x.shape[2:])[-2:]))


class Window(NamedTuple):
    """Each field has the height first, and then the width."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: Pads = ((0, 0), (0, 0))

    @classmethod
    def of(cls, call: Call, kernel: Sequence[int]) -> "Window":
        """The window of a node, for its input ``as_map``."""
        axes = len(kernel)
        pads = call.get("pads", [0] * 2 * axes)
        window = cls(
            kernel=(1, *kernel)[-2:],
            strides=(1, 1, *call.get("strides", ()))[-2:],
            dilations=(1, 1, *call.get("dilations", ()))[-2:],
            pads=((0, 0), *zip(pads[:axes], pads[axes:], strict=True))[-2:],
        )
        auto_pad = call.get("auto_pad", "NOTSET")
        if not auto_pad.startswith("SAME"):
            return window
        same = window.same_pads(as_map(call.x))
        if auto_pad == "SAME_LOWER":
            same = tuple((after, before) for before, after in same)
        return window._replace(pads=same)

    @property
    def extents(self) -> list[int]:
        pairs = zip(self.kernel, self.dilations, strict=True)
        return [(size - 1) * dilation + 1 for size, dilation in pairs]

    def output_size(self, x: Value) -> list[int]:
        axes = zip(x.shape[2:], self.pads, self.extents, self.strides, strict=True)
        return [(size + sum(pad) - extent) // stride + 1 for size, pad, extent, stride in axes]

    def reaching(self, x: Value, output_size: Sequence[int]) -> "Window":
        """With just the padding after each axis that gives an output of that size."""
        axes = zip(x.shape[2:], output_size, self.pads, self.extents, self.strides, strict=True)
        pads = [
            (before, max((steps - 1) * stride + extent - before - size, 0))
            for size, steps, (before, _), extent, stride in axes
        ]
        return self._replace(pads=tuple(pads))

    def same_pads(self, x: Value) -> Pads:
        """What LiteRT's padding ``SAME`` adds to ``x``."""
        pads = []
        for size, extent, stride in zip(x.shape[2:], self.extents, self.strides, strict=True):
            total = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
            pads.append((total // 2, total - total // 2))
        return tuple(pads)

    def is_same(self, x: Value) -> bool:
        """Whether it is padded as by ``SAME``, apart from padding that it never reaches."""
        return self.reaching(x, self.output_size(x)).pads == self.same_pads(x) and (
            self.output_size(x) == self._replace(pads=self.same_pads(x)).output_size(x)
        )

    def applied_to(self, x: Value, fill: float = 0.0) -> tuple[Value, dict[str, Any]]:
        """The input and the options of LiteRT's operator. It has no padding but ``SAME``."""
        x = x.in_order(NHWC)
        options = {"strideH": self.strides[0], "strideW": self.strides[1], "padding": "SAME"}
        if self.is_same(x):
            return x, options
        return padded(x, [(0, 0), (0, 0), *self.pads], fill), options | {"padding": "VALID"}
