"""What a stage of a job is, and the state that the stages hand on to each other."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from deepinv.compression.baselines import Baselines
from deepinv.compression.image_providers import ImageProvider
from deepinv.compression.pruning.pruner import Pruner
from deepinv.errors import UserError, setting
from deepinv.evaluation.cost import latencies
from deepinv.events.job import Job
from deepinv.execution.context import Context
from deepinv.images.noise import noise_images
from deepinv.jobs.trial import Trial
from deepinv.models.image_model import ImageModel
from deepinv.options import Recipe, Settings
from deepinv.reporting.report import VerdictSection
from deepinv.synthesis.builder import schedule_of
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.teacher import fastest_copy

Writer = Callable[[Path], object]
OWN = ""  # the name of the job's own images and result, beside those of its controls
_PIXELS_TIMED = 2**17


@dataclass
class State:
    """What a job was given, what its stages have made of that, and what they have to show."""

    plan: Settings
    context: Context
    networks: dict[str, ImageModel]  # by role, as they were loaded
    guidance: Guidance
    given_images: Tensor | None
    cleanup: ExitStack
    inputs: dict[str, list[Tensor]] = field(default_factory=dict)  # must not change on a resume
    own_images: Tensor | None = None  # the caller's, unless they are the folder in the plan

    # A compression has one entry in each of these under OWN, and one for each control.
    images: dict[str, ImageProvider] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)  # the latest, which each stage replaces
    students: dict[str, ImageModel] = field(default_factory=dict)  # the same before quantization
    baselines: Baselines = field(default_factory=Baselines)
    pruner: Pruner | None = None
    quantizes: bool = False  # whether an earlier stage will make ONNX files of the models
    is_judged: bool = False  # whether an earlier stage gives the verdict

    summary: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)  # the summary in words
    last_row: dict[str, float] = field(default_factory=dict)  # for a step that no stage logs
    gaps: dict[str, dict[str, float]] = field(default_factory=dict)
    charts: dict[str, Image] = field(default_factory=dict)
    remedies: list[str] = field(default_factory=list)  # what to try if the verdict fails
    verdict: VerdictSection | None = None
    files: dict[str, Writer] = field(default_factory=dict)
    _trial: Trial | None = None
    _timed: dict[int, float] = field(default_factory=dict)

    @property
    def original(self) -> ImageModel:
        """The user's model, which no compression changes."""
        return self.networks["model"]

    @property
    def original_name(self) -> str:
        """What the summary's keys call the original."""
        return "float" if self.plan.task.name == "quantize" else "teacher"

    def trial(self, job: Job) -> Trial:
        """Its images are drawn when a stage first asks."""
        self._trial = self._trial or Trial(self.original, job, self.guidance.targets)
        return self._trial

    def forward_seconds(self, role: str = "model") -> float:
        """The measured time of one image's forward pass, with the ranks sharing the work."""
        model, context = self.networks.get(role, self.original), self.context
        if id(model) not in self._timed:
            on_cpu = max(1, min(32, _PIXELS_TIMED // math.prod(model.input_size[1:])))
            count = on_cpu if context.world.device.type == "cpu" else 32
            images = noise_images(model, context.rng.at("example"), slice(0, count), context)
            copy = fastest_copy(model, model.input_size, context.precision)
            with context.precision.autocast():
                seconds = latencies([copy], images, 3)[0] / 1000
            self._timed[id(model)] = seconds / count / context.group.size
        return self._timed[id(model)]

    def synthesis_seconds(self, recipe: Recipe, images: int, steps: int) -> float:
        """A step costs about three forward passes, at the size that the schedule gives it."""
        size = self.original.input_size[1:]
        pixels = sum(math.prod(one.size) for one in schedule_of(recipe, size).step_infos(steps))
        return 3 * images * pixels / math.prod(size) * self.forward_seconds()


class Stage:
    """One part of a job. Every rank makes one, and calls ``run``.

    The constructors of all stages come before any work, so they refuse what they cannot do.
    ``run`` reads and changes ``state``, and gives ``job.track`` what a checkpoint must save.
    """

    changes_models = False  # such a stage comes after images, and before judge
    steps = 0  # how many of the job's steps it takes
    batch_size: float = 0  # the images in one of them
    first_step = 0  # how many steps come before its own. The pipeline sets this

    def __init__(self, state: State) -> None:
        self.state = state
        name = type(self).__name__.lower()
        if self.changes_models and not state.images:
            raise UserError(f"{setting('stages')} needs images before {name}")
        if self.changes_models and state.is_judged:
            raise UserError(
                f"{setting('stages')} has judge before {name}, whose result it must judge"
            )

    def seconds(self) -> float:
        """A rough estimate of its time."""
        return 0.0

    def announce(self, job: Job) -> None:
        """Say what the user should know before any stage runs."""

    def run(self, job: Job) -> None:
        raise NotImplementedError
