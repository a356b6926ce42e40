"""Count the collectives of a job's steps, and their bytes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_KINDS = {"allgather_": "gather", "alltoall_base_": "scatter", "allreduce_": "sum"}


class Flow(NamedTuple):
    """Collectives of one kind, and the bytes of one rank's part in them."""

    calls: float
    size: float


class Traffic(TorchDispatchMode):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self.calls: Counter[str] = Counter()
        self.sizes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            kind = _KINDS.get(func.overloadpacket.__name__, "other")
            sent = tree_leaves(args[1 if kind in ("gather", "scatter") else 0])
            self.calls[kind] += 1
            parts = self._ranks if kind == "scatter" else 1
            self.sizes[kind] += sum(x.nbytes for x in sent) // parts
        return func(*args, **(kwargs or {}))


def per_step(runs: Sequence[tuple[Traffic, int]]) -> dict[str, Flow]:
    """From the traffic and the steps of a shorter and a longer job."""
    (short, few), (long, many) = runs
    return {
        kind: Flow(calls / (many - few), (long.sizes[kind] - short.sizes[kind]) / (many - few))
        for kind, calls in (long.calls - short.calls).items()
    }
