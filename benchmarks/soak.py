"""Feed a followed folder in bursts, with kills, corrupt files and slow writers.

    python benchmarks/soak.py FOLDER [--images 50000] [--ranks 2] [--kills 10]

Half of the kills fall in the first bursts and half in the last, so that one start runs through all
between and would show any growth. It exits with 1 unless each good file was counted once, and the
statistics are those of one plain pass to 1e-6.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
import torch
from benchmarking import command, composed
from prometheus_client.parser import text_string_to_metric_families
from torch import Tensor

import deepinv
from deepinv.images.folders import png_bytes
from deepinv.images.idx import read_idx
from deepinv.models import fashion
from deepinv.models.image_model import ImageModel

BURSTS = 50
BURSTS_IN_A_ROW_OF_THE_TABLE = 5
WINDOW = 64
TIMED_WINDOWS = 5
IDLE_SECONDS = 40  # enough for the full listing that a still folder gets twice a minute
PATIENCE = 600  # seconds
TOLERANCE = 1e-6


def varied_images(count: int) -> Tensor:
    """The bundled images with a little noise, so that no two are the same."""
    images = read_idx(fashion.TEST_IMAGES, "t10k").images
    chosen = images[torch.randint(len(images), [count])]
    return chosen.clamp(max=247) + torch.randint(8, chosen.shape, dtype=torch.uint8)


class Feeder:
    """Writes ``images`` into ``folder``, and knows how many are whole."""

    def __init__(self, folder: Path, images: Tensor) -> None:
        folder.mkdir(parents=True)
        self._folder, self._images = folder, images
        self._begun = self.whole = 0
        self.corrupt: list[str] = []
        self._unfinished: dict[Path, bytes] = {}

    def write(self, count: int, *, slow: int = 0, corrupt: int = 0) -> None:
        """The ``slow`` ones among them stay half written until the next call."""
        for path, rest in self._unfinished.items():
            with path.open("ab") as file:
                file.write(rest)
        self.whole += len(self._unfinished) + count - slow
        self._unfinished = {}
        for number in range(count):
            content = png_bytes(self._images[self._begun])
            path = self._folder / f"frame-{self._begun}.png"
            self._begun += 1
            if number < corrupt:
                self.corrupt.append(f"corrupt-{self._begun}.png")
                (self._folder / self.corrupt[-1]).write_bytes(content[: len(content) // 3])
            if number < slow:
                middle = len(content) // 2
                content, self._unfinished[path] = content[:middle], content[middle:]
            path.write_bytes(content)


class Service:
    """The job, which is always started with the same ``words``."""

    def __init__(self, words: list[str], log: Path) -> None:
        self._words, self._log = words, log
        self._highest = 0.0  # of the counter of images, over all starts

    def start(self) -> None:
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._words, stdout=log, stderr=log)
        deadline, found = time.monotonic() + PATIENCE, None
        while found is None:
            self._pause(deadline)
            found = re.search(r"metrics at http://127.0.0.1:(\d+)/", self._log.read_text())
        self._port = int(found[1])
        self.wait_for("images_total", 0)

    def _pause(self, deadline: float) -> None:
        if self._process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"the job has ended or is stuck. See {self._log}")
        time.sleep(0.2)

    def metric(self, name: str) -> float:
        """-1 while there is none."""
        connection = HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        images = values.get("deepinv_images_total", self._highest)
        if images < self._highest:
            sys.exit(f"the counter of images fell from {self._highest} to {images}")
        self._highest = images
        return values.get(f"deepinv_{name}", -1)

    def wait_for(self, name: str, least: float) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.metric(name) < least:
            self._pause(deadline)

    def _family(self) -> list[psutil.Process]:
        """torchrun gives each rank a session of its own, so no process group holds them all."""
        launcher = psutil.Process(self._process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self._family()) / 1e6

    def kill(self) -> None:
        if self._process.poll() is None:
            for process in self._family():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()


def feed_in_bursts(service: Service, feeder: Feeder, count: int, kills: int) -> None:
    killed = {*range(kills // 2), *range(BURSTS - (kills - kills // 2), BURSTS)}
    print("| images | CPU ms for each file | MB in all processes |\n| --- | --- | --- |")
    row_start: tuple[int, float] | None = None  # the images and CPU seconds, unless killed since
    for burst in range(BURSTS):
        before = feeder.whole
        feeder.write(count // BURSTS, slow=3, corrupt=2)
        if burst in killed:
            service.wait_for("images_total", before + 4)  # more than the slow ones
            time.sleep(random.uniform(0, 0.3))
            service.kill()
            service.start()
            row_start = None
        service.wait_for("images_total", feeder.whole)
        if (burst + 1) % BURSTS_IN_A_ROW_OF_THE_TABLE == 0:
            seconds, cost = service.cpu_seconds(), "after a kill"
            if row_start is not None:
                cost = f"{1000 * (seconds - row_start[1]) / (feeder.whole - row_start[0]):.2f}"
            fed = (burst + 1) * (count // BURSTS)
            print(f"| {fed:,} | {cost} | {service.megabytes():,.0f} |", flush=True)
            row_start = feeder.whole, seconds
    feeder.write(0)
    service.wait_for("images_total", feeder.whole)
    service.wait_for("unreadable_files", len(feeder.corrupt))


def time_idling_and_windows(service: Service, feeder: Feeder) -> None:
    before = service.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    print(f"idle: {(service.cpu_seconds() - before) / IDLE_SECONDS:.1%} of a core in all")
    delays = []
    for _ in range(TIMED_WINDOWS):
        windows = service.metric("drift_windows_total")
        feeder.write(WINDOW)
        written = time.monotonic()
        service.wait_for("drift_windows_total", windows + 1)
        delays.append(time.monotonic() - written)
        service.wait_for("images_total", feeder.whole)
    print(f"a full window is in /metrics after {min(delays):.1f} to {max(delays):.1f} s")


@torch.no_grad()
def largest_error(model: ImageModel, images: Tensor, found: deepinv.Statistics) -> float:
    """From sums in float64: of a mean in units of the deviation, or of a variance as a share."""
    sums = {name: torch.zeros(3, len(x.mean), dtype=torch.float64) for name, x in found.items()}
    for name, layer in model.network.named_modules():
        if name in found:

            def add(_: Any, inputs: tuple[Tensor], total: Tensor = sums[name]) -> None:
                x = inputs[0].transpose(0, 1).flatten(1).double()
                total[0] += x.shape[1]
                total[1:] += torch.stack((x.sum(1), x.square().sum(1)))

            layer.register_forward_pre_hook(add)
    for batch in images.split(100):
        model(batch / 255)
    errors = []
    for name, (count, first, second) in sums.items():
        mean, var = first / count, second / count - (first / count).square()
        if found[name].count != count[0]:
            sys.exit(f"{name} counts {found[name].count} values for {count[0]}")
        errors += [(found[name].mean - mean) / var.sqrt(), (found[name].var - var) / var]
    return float(torch.cat(errors).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kills", type=int, default=10)
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    inbox, run = options.folder / "inbox", options.folder / "run"
    images = varied_images(options.images // BURSTS * BURSTS + TIMED_WINDOWS * WINDOW)
    feeder = Feeder(inbox, images)
    with composed("task=inspect") as (_, networks, _):
        model = networks["model"].eval()
    monitor = options.folder / "monitor.safetensors"
    reference = model.normalise(varied_images(2000) / 255)
    deepinv.DriftMonitor(model.network, reference, WINDOW).save(monitor)

    settings = ["task=inspect", "task.follow=true", "task.metrics_port=0"]
    settings += [f"task.data={inbox}", f"task.reference={monitor}"]
    service = Service(command(run, *settings, ranks=options.ranks), options.folder / "log.txt")
    try:
        service.start()
        feed_in_bursts(service, feeder, options.images, options.kills)
        time_idling_and_windows(service, feeder)
        counted, alarms = service.metric("images_total"), service.metric("drift_alarms_total")
        windows = service.metric("drift_windows_total")
    finally:
        service.kill()

    lines = (run / "unreadable.jsonl").read_text().splitlines()
    are_named = {json.loads(line)["file"] for line in lines} == set(feeder.corrupt)
    error = largest_error(model, images, deepinv.load_statistics(run))
    print(
        f"counted {counted:,.0f} of {len(images):,}; {alarms:.0f} alarms in {windows:.0f} windows"
    )
    print(f"just the {len(feeder.corrupt)} corrupt files are named: {are_named}")
    print(f"largest error of the statistics: {error:.1e}")
    sys.exit(not (counted == len(images) and are_named and error <= TOLERANCE))


if __name__ == "__main__":
    main()
