"""What the comparisons in this folder share: run a job as a user does, and open it again."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import hydra
import yaml
from omegaconf import OmegaConf

from deepinv.cli.arguments import typed_keys
from deepinv.cli.choices import checked, register_choices
from deepinv.cli.experiments import with_stored_experiments
from deepinv.distributed.launch import join
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.jobs.networks import Networks
from deepinv.jobs.plan import Planner, outline
from deepinv.jobs.probes import Probes
from deepinv.jobs.settings import Settings
from deepinv.models.image_model import ImageModel
from deepinv.options import conf_folder, validated
from deepinv.runs.config import Config
from deepinv.synthesis.guidance import Guidance
from deepinv.trees import merged

_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def command(folder: Path, *overrides: str, ranks: int = 1) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *_LOOPBACK]
    program = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "deepinv"]
    return [*program, "wandb.mode=disabled", f"output_dir='{folder}'", *overrides]


def job(folder: Path, *overrides: str, ranks: int = 1) -> dict[str, Any]:
    """The summary of a job, with its ``metrics`` and the ``wall`` seconds of the whole command."""
    if folder.exists():
        sys.exit(f"{folder} exists, and a job that resumes cannot be timed")
    return resumed(folder, *overrides, ranks=ranks)


def resumed(folder: Path, *overrides: str, ranks: int = 1) -> dict[str, Any]:
    started = time.perf_counter()
    subprocess.run(command(folder, *overrides, ranks=ranks), check=True, stdout=sys.stderr)
    wall = time.perf_counter() - started
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "summary.json").read_text()) | {"wall": wall, "metrics": rows}


def seconds_per_step(run: dict[str, Any]) -> float:
    """Without the first step, which also warms up, and the last, which also saves and scores."""
    rows = run["metrics"][:-1]
    spans = ((b["step"] - a["step"]) / b["throughput/steps_per_second"] for a, b in pairwise(rows))
    return sum(spans) / (rows[-1]["step"] - rows[0]["step"])


Opened = tuple[Settings, dict[str, ImageModel], Context]


def opened(folder: Path, **changes: Any) -> AbstractContextManager[Opened]:
    """The plan and the networks, by role, of a job that this process has just run."""
    saved = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
    return _planned(validated(Config, merged(saved, changes)), "fp32")


def composed(*overrides: str, precision: str = "fp32") -> AbstractContextManager[Opened]:
    """The same for a command line."""
    register_choices()
    with hydra.initialize_config_dir(str(conf_folder()), version_base="1.3"):
        settings = hydra.compose("config", with_stored_experiments(list(overrides)))
    tree = OmegaConf.to_container(settings, resolve=True)
    return _planned(checked(tree, typed_keys(overrides)), precision)


@contextmanager
def _planned(config: Config, precision: str) -> Iterator[Opened]:
    with join() as world, ExitStack() as cleanup:
        context = Context(world, Precision(precision, world.device), RngKey(config.seed))
        request = validated(Settings, config.split()[0])
        outlined = outline(request.task.checked(request), (), world.device, is_double=False)
        networks = Networks(outlined, {}, context, cleanup)
        outlined.task.load_networks(outlined, networks)
        guidance = Guidance(networks.model, prior=networks.by_role.get("prior"))
        planner = Planner(Probes(networks, guidance, context), is_double=False)
        yield planner.resolve(request).plan, networks.by_role, context
