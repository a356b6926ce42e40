"""The speed of ``task=inspect`` on JPEG files and on shards, beside a plain ``DataLoader``.

    python benchmarks/inspect_speed.py FOLDER [--images 500] [--rounds 3] [--workers 1] model=...

Only the loop over the images is timed, and no start-up. The ways take turns. Trust the wall clock
only on a quiet machine: other work disturbs CPU time less, but that cannot show any overlap.
"""

import argparse
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from benchmarking import composed
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from webdataset import ShardWriter

import deepinv
from deepinv.execution.allocator import retain_freed_memory
from deepinv.images.folders import find_images
from deepinv.jobs.observer import Observer
from deepinv.jobs.settings import Settings
from deepinv.models.image_model import ImageModel

BATCH = 64
SHARD = 100  # images


class Stopwatch(Observer):
    """The wall and CPU seconds of a loop, with those of the processes that end in it."""

    @contextmanager
    def around_loop(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        yield
        self.wall, self.cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu


def copy_as_files_and_shards(paths: list[Path], scratch: Path) -> None:
    (scratch / "files/all").mkdir(parents=True)
    with ShardWriter(str(scratch / "%04d.tar"), maxcount=SHARD, verbose=0) as shards:
        for number, path in enumerate(paths):
            shutil.copy(path, scratch / f"files/all/{number}.jpg")
            shards.write({"__key__": str(number), "jpg": path.read_bytes()})


@torch.inference_mode()
def plain(model: ImageModel, folder: Path, workers: int, layout: torch.memory_format) -> Stopwatch:
    side = model.input_size[1]
    steps = [
        transforms.Resize(round(side / model.framing.crop), transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(side),
        transforms.ToTensor(),
    ]
    data = datasets.ImageFolder(folder, transforms.Compose(steps))
    stopwatch = Stopwatch()
    with stopwatch.around_loop():
        for images, _ in DataLoader(data, BATCH, num_workers=workers):
            output = model(images.to(model.mean.device, memory_format=layout))
        output.cpu()  # waits for a GPU
    return stopwatch


def tuned(model: ImageModel, folder: Path, workers: int) -> Stopwatch:
    """With the layout and the allocator that a job has."""
    with retain_freed_memory(model.mean.device):
        return plain(model, folder, workers, torch.channels_last)


def inspected(plan: Settings, data: Path) -> Stopwatch:
    stopwatch, model = Stopwatch(), plan.model.given()
    deepinv.run(
        "inspect", model, data=data, batch_size=BATCH, observers=[stopwatch], progress=False
    )
    return stopwatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1, help="of the DataLoader")
    options, overrides = parser.parse_known_args()
    paths = [path for some in find_images(options.folder).values() for path in some]
    paths = paths[: options.images]
    with composed("task=inspect", *overrides) as (plan, networks, _), TemporaryDirectory() as name:
        scratch = Path(name)
        copy_as_files_and_shards(paths, scratch)
        loaded = networks["model"].eval(), scratch / "files", options.workers
        ways: dict[str, Callable[[], Stopwatch]] = {
            "`DataLoader` and forward pass": partial(plain, *loaded, torch.contiguous_format),
            "The same in `channels_last`, keeping freed memory": partial(tuned, *loaded),
            "`task=inspect` on files": partial(inspected, plan, scratch / "files"),
            "`task=inspect` on shards": partial(inspected, plan, scratch / "*.tar"),
        }
        rounds = [{way: run() for way, run in ways.items()} for _ in range(options.rounds)]
    print("| way | images for each CPU second | for each second |\n| --- | --- | --- |")
    for way in ways:
        cpu = median(len(paths) / times[way].cpu for times in rounds)
        wall = median(len(paths) / times[way].wall for times in rounds)
        print(f"| {way} | {cpu:.1f} | {wall:.1f} |")


if __name__ == "__main__":
    main()
