"""What a stage of a job is, what it is given, and what it returns."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from PIL.Image import Image
from torch import Tensor

from deepinv.compression.image_providers import TrainingImages
from deepinv.compression.pruning.pruner import Pruner
from deepinv.errors import UserError
from deepinv.evaluation.cost import FedFile
from deepinv.execution.context import Context
from deepinv.files import Writer
from deepinv.images.datasets import Images
from deepinv.jobs.job import Job
from deepinv.jobs.probes import Probes
from deepinv.jobs.record import ImageSet
from deepinv.jobs.settings import Settings, Task
from deepinv.jobs.trial import Trial, TriedCut
from deepinv.models.image_model import ImageModel
from deepinv.reporting.report import Gaps, TableRow, VerdictSection
from deepinv.synthesis.guidance import Guidance


@dataclass(frozen=True)
class Setup:
    """What a job was given.

    Attributes:
        cleanup: Is closed when the job ends.
        images, own_images: The tensors that the caller passed to ``run`` under those names.
        real_images: If this job is another's control on real images, the images to learn from.
    """

    plan: Settings
    probes: Probes
    cleanup: ExitStack
    images: Tensor | None = None
    own_images: Tensor | None = None
    real_images: Images | None = None

    @property
    def context(self) -> Context:
        return self.probes.context

    @property
    def guidance(self) -> Guidance:
        return self.probes.guidance

    @property
    def networks(self) -> Mapping[str, ImageModel]:
        """The networks as they were loaded, by role, such as "model" or "student"."""
        return self.probes.networks.by_role

    @property
    def original(self) -> ImageModel:
        """The user's model, which no compression changes."""
        return self.probes.model


@dataclass
class State:
    """What the stages of a job hand on to each other.

    Attributes:
        models: The result so far, as a PyTorch ``"module"`` and then as an ``"onnx"`` file.
        images: The images that a compression learns from.
        eval_images: The images that it is scored on.
        keeps_tail: Whether the result has the original's last steps, such as suppressing boxes.
        trial: Compares the candidates that a stage chooses between.
        pruner: The pruner that cuts the module, if the job prunes.
        tries: The cuts that the search for a ratio compared, by their ratio.
        float_files: The unquantized ONNX files of "teacher" and "student", if a quantization has
            exported them. They are timed beside the ``tries``.
        layer_bits: The width of each layer's weights, if the result is quantized.
        summary: Figures that a stage of your own adds to the job's summary.
    """

    models: dict[str, Any] = field(default_factory=dict)
    images: TrainingImages | None = None
    eval_images: Images | None = None
    keeps_tail: bool = False
    trial: Trial | None = None
    pruner: Pruner | None = None
    tries: Mapping[float, TriedCut] = field(default_factory=dict)
    float_files: Mapping[str, FedFile] = field(default_factory=dict)
    layer_bits: Mapping[str, int] | None = None
    summary: dict[str, Any] = field(default_factory=dict)

    @property
    def latest_model(self) -> Any:
        """The ONNX model if there is one, or else the module, or else ``None``."""
        return self.models.get("onnx", self.models.get("module"))


@dataclass(frozen=True, kw_only=True)
class StageResult:
    """What a stage adds to the job's result and its report.

    Attributes:
        summary: Its entries in ``summary.json``.
        lines: The same in words, by their heading.
        files: By name, a function that writes each.
        metrics: Values for the last row of the metrics, unless the stage's steps log that.
        gaps: For each set of images, the gap at each layer.
        table: Rows of the before-and-after table.
        slowdown: A warning that the result is slower than the original.
        choices: The values that it settled for keys of the task. The controls take them over.
        had_measured_targets: Whether its images were made with statistics of real ones.
    """

    summary: Mapping[str, Any] = field(default_factory=dict)
    lines: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Writer] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    charts: Mapping[str, Image] = field(default_factory=dict)
    gaps: Gaps = field(default_factory=dict)
    verdict: VerdictSection | None = None
    table: Sequence[TableRow] = ()
    slowdown: str | None = None
    choices: Mapping[str, Any] = field(default_factory=dict)
    had_measured_targets: bool = False

    def followed_by(self, later: "StageResult") -> "StageResult":
        """Both results merged. Where they have the same entry, the ``later`` one counts."""
        return StageResult(
            summary={**self.summary, **later.summary},
            lines={**self.lines, **later.lines},
            files={**self.files, **later.files},
            metrics={**self.metrics, **later.metrics},
            charts={**self.charts, **later.charts},
            gaps={**self.gaps, **later.gaps},
            verdict=later.verdict or self.verdict,
            table=[*self.table, *later.table],
            slowdown=later.slowdown or self.slowdown,
            choices={**self.choices, **later.choices},
            had_measured_targets=self.had_measured_targets or later.had_measured_targets,
        )


class Stage:
    """One part of a job. Every rank makes one, and calls ``run``.

    The constructors of all stages come before any work, so they refuse what they cannot do.
    ``run`` reads and changes ``state``, and gives ``job.track`` what a checkpoint must save.

    Attributes:
        must_follow: The stages that must be in the job, and come before this one.
        must_precede: The stages that must come after this one, if the job has them.
        steps: How many of the job's steps it takes.
        is_open_ended: Whether ``steps`` is unknown until it has run, or it runs until stopped.
        inputs, folders: What must not change before the job resumes: tensors by their Python
            argument, and folders of images by their key.
        image_source: Where its images come from, in words.
        image_set: The images that it delivers as the job's result.
    """

    task_type: ClassVar[type[Task]] = Task  # the tasks that it can serve
    must_follow: ClassVar[tuple[str, ...]] = ()
    must_precede: ClassVar[tuple[str, ...]] = ()

    steps = 0
    is_open_ended = False
    inputs: Mapping[str, list[Tensor]] = {}
    folders: Mapping[str, Path] = {}
    image_source: str | None = None
    image_set: ImageSet | None = None

    def __init__(self, setup: Setup, state: State) -> None:
        if not isinstance(setup.plan.task, self.task_type):
            name = type(self).__name__.lower()
            raise UserError(f"the stage {name} does not fit task={setup.plan.task.name}")
        self.setup, self.state = setup, state
        self.plan, self.context = setup.plan, setup.context
        self.task: Any = setup.plan.task

    def seconds(self) -> float:
        """How long it will take, from a few timed steps. Only a dry run asks."""
        return 0.0

    def before_work(self, job: Job) -> None:
        """Say or refuse what the user should hear of before any stage runs."""

    def run(self, job: Job) -> StageResult | None:
        raise NotImplementedError


def run_stages(stages: Sequence[Stage], job: Job) -> StageResult:
    combined = StageResult()
    for stage in stages:
        combined = combined.followed_by(stage.run(job) or StageResult())
    return combined
