"""Count what the ranks send in a step of a job, and project its cost on 8 and 64 GPUs.

    torchrun --nproc_per_node=2 benchmarks/scaling.py task.steps=100 task.steps=200 [overrides]

The job runs with each of the first two overrides, and the difference is divided by the difference
in steps. The projection assumes ring algorithms, and no overlap with computation.
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepinv.cli import entry as cli
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.launch import join

# Assumed, by number of GPUs: seconds for one collective, and bytes a second for each GPU.
LINKS = {8: (20e-6, 150e9), 64: (100e-6, 25e9)}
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


def projected_seconds(flows: dict[str, Flow], gpus: int) -> float:
    latency, bandwidth = LINKS[gpus]
    passes = {"gather": gpus - 1, "scatter": gpus - 1, "sum": 2 * (gpus - 1) / gpus}
    return sum(
        calls * latency + size * passes.get(kind, 1) / bandwidth
        for kind, (calls, size) in flows.items()
    )


def main() -> None:
    script, short, long, *overrides = sys.argv
    with join() as world:
        runs, home = [], all_gather_objects(mkdtemp() if world.is_main else "", world.group)[0]
        for index, length in enumerate((short, long)):
            folder = Path(home, str(index))
            quiet = ["wandb.mode=disabled", "log_every=1000000", "eval.every=1000000"]
            sys.argv = [script, f"output_dir='{folder}'", *quiet, *overrides, length]
            with Traffic(world.group.size) as traffic, redirect_stdout(sys.stderr):
                cli.main()
            world.barrier()
            runs.append((traffic, json.loads((folder / "summary.json").read_text())["steps"]))
        if world.is_main:
            flows = per_step(runs)
            cells = [flows.get(kind, Flow(0, 0)) for kind in _KINDS.values()]
            texts = [f"{calls:.3g}, {size / 1e3:,.1f} kB" for calls, size in cells]
            texts += [f"{1e3 * projected_seconds(flows, gpus):.2f}" for gpus in LINKS]
            print(f"| {' | '.join(_KINDS.values())} | ms on 8 GPUs | ms on 64 GPUs |")
            print(f"| {' | '.join(texts)} |")


if __name__ == "__main__":
    main()
