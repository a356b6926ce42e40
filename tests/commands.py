"""Run the command line, in this process or as a user does, and read what it wrote."""

import gzip
import json
import os
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from PIL import Image

from deepinv.cli import entry as cli
from deepinv.cli.arguments import typed_keys
from deepinv.cli.choices import checked, register_choices
from deepinv.cli.experiments import with_stored_experiments
from deepinv.compression.image_providers import unlabelled
from deepinv.compression.least_squares import Views
from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.progress import Silent
from deepinv.execution.rng import RngKey
from deepinv.images.idx import LabelledImages, read_idx
from deepinv.jobs.networks import Networks
from deepinv.jobs.plan import Planner, outline
from deepinv.jobs.probes import Probes
from deepinv.jobs.settings import Settings
from deepinv.models import fashion
from deepinv.modules.copies import freeze
from deepinv.options import conf_folder, validated
from deepinv.reporting.report import Report
from deepinv.synthesis.builder import build_synthesis
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.image_sets import drawn_settings, synthesise

ROOT = Path(__file__).resolve().parents[1]
SMALL = [
    "task.steps=4",
    "task.batch_size=7",
    "log_every=1",
    "synthesis.batch_size=5",
    "synthesis.steps=2",
    "synthesis.every=2",
    "synthesis.warmup_rounds=1",
    "jvp.every=2",
]


INVERT = ["task=invert", "task.images=7", "task.batch_size=4", "task.steps=3", "log_every=1"]


FEW = 100


def _first_images(folder, split):
    data = read_idx(folder, split)
    return LabelledImages(*(one[:FEW] for one in data)) if folder == fashion.TEST_IMAGES else data


@contextmanager
def no_exports():
    """Jobs write an empty ``student.pt2``, and no ``student.onnx``."""
    with (
        mock.patch("deepinv.models.program.export_program", return_value=b""),
        mock.patch("deepinv.jobs.stages.export.onnx_file", return_value=None),
    ):
        yield


def train(folder, *overrides, export=False, report=False, holdout=False, all_images=False):
    """The job in this process, or on this rank. Its slow last steps are off unless asked.

    Unless it has ``all_images``, the bundled ones are cut to ``FEW``.
    """
    argv = ["train.py", f"output_dir='{folder}'", "wandb.mode=disabled"]
    argv += [*["eval.holdout=0"] * (not holdout), *overrides]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", argv))
        stack.enter_context(mock.patch.dict(os.environ))
        # Hydra would compose the whole config once more, only to read hydra.mode.
        stack.enter_context(mock.patch("hydra._internal.hydra.Hydra.get_mode", return_value=None))
        # Most tests' teachers are untrained.
        stack.enter_context(mock.patch("deepinv.jobs.stages.judge.beats_chance", lambda *_: True))
        if not export:
            stack.enter_context(no_exports())
        if not all_images:
            stack.enter_context(mock.patch("deepinv.images.loading.read_idx", _first_images))
        if not report:
            stack.enter_context(mock.patch.multiple(Report, html=lambda _: "", charts={}))
        return cli.main()


def saved_images(folder):
    """The bytes and labels of an inversion's files, in the order in which they were made."""
    paths = sorted(folder.glob("images/*/*.png"), key=lambda path: path.name)
    pixels = torch.stack([torch.tensor(np.atleast_3d(Image.open(path))) for path in paths])
    labels = [int(path.parent.name.partition("_")[0]) for path in paths]
    return pixels.permute(0, 3, 1, 2), torch.tensor(labels)


LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launch(script, *args, **options):
    return finish(start(script, *args, **options))


def finish(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def start(script, *args, cwd, ranks=None, gpus=False, launcher=LOOPBACK):
    """A real command on loopback, by a user who has no terminal and no wandb login."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    env |= {"HOME": str(cwd), "NETRC": str(cwd / "none"), "WANDB_ERROR_REPORTING": "false"}
    env |= {"OMP_NUM_THREADS": "1"}
    env |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    torchrun += launcher
    return subprocess.Popen(
        [sys.executable, *(torchrun if ranks else []), str(ROOT / script), *args],
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def shared_figures(folder):
    """Every logged value that must not depend on the world size."""
    own = ("replica/", "throughput/")
    return [{k: v for k, v in row.items() if not k.startswith(own)} for row in metrics(folder)]


def wandb_records(path):
    """The records of a ``.wandb`` file, which is a LevelDB log after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(message)
            message = b""


def write_idx(path, values):
    header = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape)
    path.write_bytes(gzip.compress(header + values.byte().numpy().tobytes()))


@cache
def composed(*overrides):
    """The request that a command line makes."""
    register_choices()
    with initialize_config_dir(str(conf_folder()), version_base="1.3"):
        settings = compose("config", with_stored_experiments(list(overrides)))
    return checked(OmegaConf.to_container(settings, resolve=True), typed_keys(overrides))


def request_of(*overrides):
    request = validated(Settings, composed(*overrides).split()[0])
    return request.task.checked(request)


def _planner(request, context, modules):
    is_double = context.precision.name == "fp64"
    outlined = outline(request, modules, context.world.device, is_double=is_double)
    with ExitStack() as cleanup:
        networks = Networks(outlined, modules, context, cleanup)
        outlined.task.load_networks(outlined, networks)
    guidance = Guidance(networks.model, prior=networks.by_role.get("prior"))
    return Planner(Probes(networks, guidance, context), is_double)


def probes_of(*overrides, context=None):
    return _planner(request_of(*overrides), context or cpu_context(), {}).probes


def networks_of(*overrides, context=None):
    """The networks of a command line, by role."""
    return probes_of(*overrides, context=context).networks.by_role


def built_model(*overrides, context=None):
    """The model of a command line, which need not be trained."""
    return networks_of("task=ntk", *overrides, context=context)["model"]


def resolved(request, context=None, **modules):
    """The plan, and the keys that it leaves out."""
    return _planner(request, context or cpu_context(), modules).resolve(request)


def planned(*overrides, **options):
    """The plan of a command line. ``model=`` and the other roles may be modules."""
    return resolved(request_of(*overrides), **options)[0]


def views(images):
    """``images``, all in one batch, however many are asked for."""
    return Views(lambda _: images.clone(), 10**6, Group())


def cpu_context(precision="fp32", group=None):
    cpu = torch.device("cpu")
    return Context(World(group or Group(), cpu), Precision(precision, cpu), RngKey(0))


def check_autocast(folder, name, overrides):
    """Convolutions run in the half format, and the job stays near that in fp32."""
    formats = {}
    for precision in ("fp32", name):
        formats[precision] = seen = set()

        def watch(layer, _, output, seen=seen):
            if isinstance(layer, torch.nn.Conv2d) and output.requires_grad:
                seen.add(output.dtype)

        with torch.nn.modules.module.register_module_forward_hook(watch):
            train(folder / precision, *overrides, f"precision={precision}")
    assert formats["fp32"] == {torch.float32}
    assert {"bf16": torch.bfloat16, "fp16": torch.float16}[name] in formats[name]
    half, full = (metrics(folder / one)[0]["loss/statistics"] for one in (name, "fp32"))
    assert 1e-6 < abs(half / full - 1) < 0.05


def synthesis_of(context, *overrides):
    """That of a command line, on the bundled teacher's architecture with random weights."""
    plan, model = planned(*overrides), context.place(freeze(fashion.build("teacher")))
    return build_synthesis(plan.task.synthesis_settings(plan), Guidance(model), context)


def drawn_set(model, count, context, stream, steps=None):
    """Drawn images that are refined on ``model``, as the verdict's are."""
    settings = drawn_settings(count, 16, steps)
    return unlabelled(synthesise(stream, settings, Guidance(freeze(model)), context, Silent()))


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (6, 4))).save(path, **options)
