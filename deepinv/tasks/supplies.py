"""Where a compression's images come from: synthesis, a folder, or a control's noise or data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from deepinv.config import Config, Distill, Folder, Synthesis
from deepinv.data.folders import to_bytes
from deepinv.data.idx import LabelledImages
from deepinv.data.images import Images
from deepinv.distillation.pool import ReplayPool
from deepinv.errors import JobError, warn
from deepinv.fitting.views import Views
from deepinv.models.classifier import Classifier
from deepinv.run.pictures import Gallery
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.modules import frozen
from deepinv.runtime.state import Own, State, own_figures
from deepinv.synthesis.loop import balanced_labels
from deepinv.synthesis.objective import Losses
from deepinv.tasks.images import is_from_inversion, noise_images, read_images
from deepinv.tasks.limits import check_checkpoint_size, pool_capacity
from deepinv.tasks.models import statistics_targets
from deepinv.tasks.recipes import build_synthesis

_KEPT_IN_MEMORY = 2**31  # bytes
_PIXELS_AT_ONCE = 2**19


class Supply:
    def sample(self, draws: Draws, shard: slice) -> Tensor:
        """Images in [0, 1] for the global indices in ``shard``."""
        raise NotImplementedError

    def prepare(self, reporter: Reporter) -> None:
        """Called on every rank before the first sample."""

    def refill(self, step: int) -> None:
        """Called on every rank before each of the student's steps."""

    def figures(self) -> dict[str, Tensor | float]:
        return {}

    def gallery(self) -> Gallery | None:
        return None

    def close(self) -> None:
        pass


def views_of(
    supply: Supply,
    view: Callable[[Tensor, Draws, slice], Tensor],
    model: Classifier,
    context: Context,
) -> Views:
    size = max(1, min(32, _PIXELS_AT_ONCE // math.prod(model.input_size[1:])))
    draws = context.draws.at("calibration")
    return Views(lambda part: view(supply.sample(draws, part), draws, part), size, context.group)


def _apart_from_student(losses: Losses) -> Losses:
    taken = ("jvp", "distillation", "features")
    return {f"synthesis_{name}" if name in taken else name: one for name, one in losses.items()}


class SyntheticSupply(Supply):
    """A replay pool that gains a batch every few steps, or ``task.images`` before the first."""

    def __init__(
        self, teacher: Classifier, student: Classifier, config: Config, context: Context
    ) -> None:
        task, options = config.task, config.synthesis
        assert isinstance(task, Distill) and isinstance(options, Synthesis)
        self._options, self._classes, self._total = options, teacher.classes, task.images
        with context.world.together():
            check_checkpoint_size(task, options, teacher, context)
            targets = statistics_targets(config, teacher)
        self._synthesis = build_synthesis(
            teacher,
            task,
            options,
            config.statistics,
            context,
            targets=targets,
            student=student,
            compile=config.compile,
        )
        self._pool = ReplayPool(pool_capacity(task, options), context.world.device)
        # The first rounds would otherwise hold only the first of many classes.
        self._order: list[int] = list(range(len(self._classes)))
        if len(self._order) > options.batch_size:
            self._order = context.draws.at("classes").permutation(len(self._order)).tolist()
        self._group, self._rounds = context.group, 0
        self._figures: dict[str, Tensor | float] = {}
        self._latest: list[Tensor] = []  # the bytes and labels of the last round

    def state_dict(self) -> State:
        return {
            "rounds": self._rounds,
            "synthesis": self._synthesis.state_dict(),
            "pool": self._pool.state_dict(),
            "latest": self._latest,
            "figures": Own(self._figures),
        }

    def load_state_dict(self, state: State) -> None:
        self._rounds, self._latest = state["rounds"], state["latest"]
        self._synthesis.load_state_dict(state["synthesis"])
        self._pool.load_state_dict(state["pool"])
        self._figures = own_figures(state["figures"], self._group)

    def _round(self, done: int) -> None:
        """``done`` counts the student's steps."""
        size, steps, keeper = self._options.batch_size, self._options.steps, self._keeper

        def watch(step: int, losses: Losses) -> None:
            keeper.losses.add(done + 1, _apart_from_student(losses))
            if step + 1 < steps:
                keeper.point(done, ends_step=False)
            else:
                keeper.losses.check()

        labels = balanced_labels(self._rounds * size, size, self._order)
        made = self._synthesis.run(self._rounds, labels, steps, watch)
        figures = self._synthesis.figures(_apart_from_student(made.losses))
        self._figures = {name: float(value) for name, value in figures.items()}
        self._latest = [to_bytes(made.images), labels]
        if self._rounds >= self._options.warmup_rounds:
            self._pool.add(made.images)
        self._rounds += 1

    def prepare(self, reporter: Reporter) -> None:
        self._keeper, options = reporter.keeper, self._options
        self._keeper.track("supply", self)
        while (made := (self._rounds - options.warmup_rounds) * options.batch_size) < (
            self._total or 1
        ):
            self._round(0)
            if self._total and made >= 0:
                reporter.say(f"synthesised {len(self._pool)}/{self._total} images")
            self._keeper.point(0, ends_step=False, force=self._total is not None)

    def refill(self, step: int) -> None:
        due = self._options.warmup_rounds + 1 + step // self._options.every
        if not self._total and self._rounds < due:
            self._round(step)

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        return self._pool.sample(draws, shard)

    def figures(self) -> dict[str, Tensor | float]:
        """Those of the last synthesis step."""
        return self._figures | {"pool/images": len(self._pool)}

    def gallery(self) -> Gallery:
        gallery = Gallery(self._classes)
        gallery.add(*self._latest)
        return gallery

    def close(self) -> None:
        self._synthesis.close()


class NoiseSupply(Supply):
    def __init__(self, teacher: Classifier, context: Context) -> None:
        self._teacher, self._context = teacher, context

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        return noise_images(self._teacher, draws, shard, self._context)


class StoredSupply(Supply):
    """Images that exist already. Their labels are not used."""

    def __init__(self, data: Images, teacher: Classifier, context: Context) -> None:
        count = len(data.labels)
        if count * math.prod(teacher.input_size) <= _KEPT_IN_MEMORY:
            data = LabelledImages(data.read(range(count)), data.labels)
        self.data, self._teacher, self._precision = data, teacher, context.precision

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        chosen = draws.integers(shard, len(self.data.labels)).tolist()
        return self._precision.from_bytes(self.data.read(chosen))

    def gallery(self) -> Gallery:
        return seen_gallery(self.data, self._teacher, self._precision.from_bytes)


def seen_gallery(data: Images, model: Classifier, placed: Callable[[Tensor], Tensor]) -> Gallery:
    """Evenly spaced images, under the class that ``model`` gives them."""
    count, gallery = len(data.labels), Gallery(model.classes, caption="seen as ")
    with torch.no_grad(), frozen(model):
        for pixels in data.read(range(0, count, math.ceil(count / 24))).split(4):
            gallery.add(pixels, model(placed(pixels)).argmax(1))
    return gallery


def folder_supply(options: Folder, teacher: Classifier, context: Context) -> Supply:
    if options.data is None:
        raise JobError("synthesis=folder needs the run folder of a task=invert as synthesis.data")
    data = read_images("synthesis.data", options.data, "train", teacher, context, labelled=False)
    if not is_from_inversion(options.data):
        warn(
            f"synthesis.data={options.data} is not a run folder. The result is data-free only if "
            "its images are synthetic"
        )
    return StoredSupply(data, teacher, context)
