"""What the comparisons in this folder share: run a job as a user does, and open it again."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import hydra
import yaml
from omegaconf import OmegaConf

from deepinv.defaults import conf_folder
from deepinv.distributed.launch import join
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.models.image_model import ImageModel
from deepinv.runs.config import Config, parse, with_eval_data
from deepinv.runs.model_builders import build_model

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
    return sum(spans) / (rows[-1]["step"] - 1)


@contextmanager
def opened(folder: Path) -> Iterator[tuple[Config, ImageModel, Context]]:
    """The settings and model of a job that this process has just run."""
    config = parse(yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8")))
    with _context(config) as context:
        yield with_eval_data(config), build_model(config.model, context).eval(), context


@contextmanager
def composed(*overrides: str) -> Iterator[tuple[Config, Context]]:
    """The settings that a command line gives."""
    with hydra.initialize_config_dir(str(conf_folder()), version_base="1.3"):
        settings = hydra.compose("config", list(overrides))
    config = parse(OmegaConf.to_container(settings, resolve=True))
    with _context(config) as context:
        yield config, context


@contextmanager
def _context(config: Config) -> Iterator[Context]:
    with join() as world:
        yield Context(world, Precision("fp32", world.device), RngKey(config.seed))
