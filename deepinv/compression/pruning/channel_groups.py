"""Channels that must be removed together, and the plan that removes some of them."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from deepinv.models.weights.channel_plan import Plan


def _block_size(width: int) -> int:
    """The number of which a cut group's width must be a multiple.

    Processors' kernels take channels in blocks. A narrow group cannot afford a large one.
    """
    if width >= 128:
        return 16
    if width >= 32:
        return 8
    if width >= 16:
        return 4
    return 1


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """``width`` channels, each of which can only be removed from several layers at once.

    ``indices`` maps a layer's name and side, which is "in" or "out", to a tensor shaped (width,
    indices of a channel). Row ``c`` holds the indices that channel ``c`` has on that side: one, or
    several as after a flattening.
    """

    width: int
    indices: dict[tuple[str, str], Tensor]

    @property
    def members(self) -> list[str]:
        """The modules that write, scale or read the channels. The one that writes them is first."""
        return list(dict.fromkeys(name for name, _ in self.indices))

    @property
    def readers(self) -> list[str]:
        """The layers that take the channels as inputs."""
        return [name for name, side in self.indices if side == "in"]

    @property
    def cuts(self) -> list[int]:
        """The numbers of channels that may be removed, from 0 upwards.

        Each cut leaves whole blocks, and at least a sixteenth of the channels.
        """
        block = _block_size(self.width)
        min_width = max(2, self.width // 16)
        widths = [width for width in range(min_width, self.width) if width % block == 0]
        return [0] + [self.width - width for width in reversed(widths)]


def plan_for(dropped: Iterable[tuple[ChannelGroup, list[int]]]) -> Plan:
    """The indices that each layer loses, if each group loses the listed channels."""
    plan: Plan = {}
    for group, channels in dropped:
        if not channels:
            continue
        for (name, side), indices in group.indices.items():
            sides = plan.setdefault(name, {})
            sides[side] = sorted(sides.get(side, []) + indices[channels].flatten().tolist())
    return plan
