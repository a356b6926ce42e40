"""Time a step of inversion on one rank and on two, with one thread each, taking turns.

    python benchmarks/compare_ranks.py [--batch 16] model=timm model.name=resnet50.a1_in1k

The control is two separate processes with half the batch each: what the machine itself allows.
"""

import argparse
import os
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from steps import Step, prepare
from timing import call_together, interleaved, worker

from deepinv.execution.precision import fastest_format

ROUNDS = 41
_CPU = torch.device("cpu")


def _make(overrides: list[str], batch: int, environment: dict[str, str], stack: ExitStack) -> Step:
    os.environ.update(environment)
    return prepare("**synthesis step**", fastest_format(_CPU), overrides, batch, stack)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    launch["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # the store is here, as it is in torchrun
    contenders: dict[str, list[tuple[int, dict[str, str]]]] = {
        "one rank": [(options.batch, {})],
        "two ranks": [(options.batch, launch | {"RANK": rank}) for rank in "01"],
        "control: two separate processes": [(options.batch // 2, {})] * 2,
    }
    steps = {}
    with ExitStack() as stack:
        for name, parts in contenders.items():
            pools = [
                stack.enter_context(worker(partial(_make, options.overrides, *one)))
                for one in parts
            ]
            steps[name] = partial(call_together, pools, _CPU)
        costs = interleaved(steps, ROUNDS, _CPU)
    print("| one thread each | ms | times faster |\n| --- | --- | --- |")
    for name, (seconds, spread, _) in costs.items():
        ratio = costs["one rank"].seconds / seconds
        print(f"| {name} | {1000 * seconds:,.0f} ± {1000 * spread:,.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
