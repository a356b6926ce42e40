"""What a job compares its images with: a saved drift monitor, or images to learn one from."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepinv.errors import UserError, error_context, setting
from deepinv.images.datasets import Images, Subset
from deepinv.images.loading import read_images
from deepinv.images.provenance import is_run
from deepinv.images.shards import find_shards
from deepinv.images.streams import FolderStream, evenly_spaced
from deepinv.images.unreadable import UnreadableFiles
from deepinv.jobs.stage import Setup
from deepinv.models.feeding import check_origin, preprocessing_of
from deepinv.statistics.drift import DriftMonitor, check_reference
from deepinv.statistics.monitor_file import FILE, MonitorFile

_USUAL_SAMPLE_SIZE = 4096  # images
_MIN_WINDOWS_IN_SAMPLE = 16
_FINGERPRINT_IMAGES = 16


def sample_size(window: int) -> int:
    """The most images whose features are kept. Large windows need more than usual."""
    return max(_USUAL_SAMPLE_SIZE, _MIN_WINDOWS_IN_SAMPLE * window)


def is_saved_monitor(path: Path) -> bool:
    return path.suffix == ".safetensors" or path.is_file() or (path / FILE).is_file()


def shuffled(data: Images, count: int, setup: Setup) -> Images:
    """Up to ``count`` of the images, in a random order.

    Files are often sorted by class, and a window of one class is unlike the whole.
    """
    order = setup.context.rng.at("windows").permutation(len(data.labels))
    return Subset(data, order[:count].tolist())


def readable_fingerprint(data: Images) -> list[Tensor]:
    """As ``fingerprint``, for data in which some files may be unreadable."""
    return [data.labels, evenly_spaced(data, _FINGERPRINT_IMAGES).pixels]


class SavedReference:
    """A monitor from a file. It brings its own layers, window and rate of false alarms."""

    images = 0  # to measure, since the monitor is learned already

    def __init__(self, path: Path, setup: Setup) -> None:
        model = setup.original
        with error_context(setting("reference")):
            saved = MonitorFile.read(path)
            if not setup.plan.statistics.any_model:
                check_origin(saved.origin, model)
            options = setup.context.group.options
            self._monitor = DriftMonitor.load(path, model.network, any_model=True, **options)
        baseline = saved.baseline
        self.window = baseline.window
        self.fingerprint = [
            *baseline.means.values(),
            *baseline.spreads.values(),
            torch.tensor([baseline.threshold]),
        ]

    def monitor(self, batch_size: int, say: Callable[[str], None]) -> DriftMonitor:
        return self._monitor


class ImageReference:
    """A folder of trusted images. ``options`` are those of ``DriftMonitor``."""

    def __init__(
        self, folder: Path, setup: Setup, unreadable: UnreadableFiles, window: int, **options: Any
    ) -> None:
        model, context = setup.original, setup.context
        self.folder, self.window = folder, window
        self._setup, self._unreadable, self._options = setup, unreadable, options
        with error_context(setting("reference")):
            _check_has_images(folder)
        data = read_images(
            "reference", folder, "t10k", model, context, labelled=False, streamed=True
        )
        with error_context(setting("reference")):
            check_reference(len(data.labels), window)
        self.fingerprint = readable_fingerprint(data)
        self._data = shuffled(data, sample_size(window), setup)
        self.images = len(self._data.labels)

    def monitor(self, batch_size: int, say: Callable[[str], None]) -> DriftMonitor:
        """Learn the monitor, with ``batch_size`` images at a time on each rank."""
        model, context = self._setup.original, self._setup.context
        say(f"measuring {self.images:,} reference images")
        global_batch_size = batch_size * context.group.size
        stream = FolderStream(self._data, self.folder, global_batch_size, self._unreadable, context)
        with closing(stream.batches()) as batches:
            return DriftMonitor(
                model.network,
                (model.normalise(batch.images) for batch in batches),
                self.window,
                preprocessing=preprocessing_of(model),
                **self._options,
                **context.group.options,
            )


def _check_has_images(folder: Path) -> None:
    if is_run(folder) and not (folder / "images").is_dir():
        raise UserError(
            f"the run folder {folder} has no {FILE}. Only an inspection with a reference writes one"
        )
    if find_shards(folder):
        raise UserError(
            "it takes a folder of image files or a saved monitor, and no shards. Unpack a few "
            "thousand of their images"
        )
