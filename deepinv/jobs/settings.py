"""A whole job's settings, and what a task is. This module loads without PyTorch.

A *request* is settings in which only the given keys are set. A *plan* has every key that counts.
"""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, SerializeAsAny, StrictBool, StrictInt
from typing_extensions import Self

from deepinv.errors import UserError
from deepinv.jobs import tasks
from deepinv.options import (
    AUTO,
    Count,
    EvalOptions,
    HardwareOptions,
    JvpOptions,
    NetworkOptions,
    Options,
    Positive,
    Recipe,
    StatisticsOptions,
    StudentOptions,
    validated,
)
from deepinv.trees import Key, Tree, merged, section_of

if TYPE_CHECKING:
    from deepinv.jobs.networks import Networks
    from deepinv.jobs.probes import Probes
    from deepinv.jobs.stage import Stage

_QUICK_EFFORT = 0.25


class Task(Options):
    """The keys under ``task``, and all that sets one task apart from the others.

    The pipeline calls the methods in the order in which they stand here. Each gets the settings
    that this task is part of. To add a task, subclass this in a new module of ``jobs/tasks/``.
    """

    name: str
    stages: list[str | dict[str, Any]] = AUTO  # each a name, or file.py:Class
    effort: Positive = 1.0  # multiplies the work that the automatic steps and images stand for

    # The keys and sections outside task that it uses, beside those that every job has.
    shared_keys: ClassVar[tuple[str, ...]] = ()
    # Its keys that only run or watch a job in another way, and may change when that resumes.
    free_keys: ClassVar[tuple[str, ...]] = ()
    # Those of run's images, own_images and terms that it takes as tensors or functions.
    python_inputs: ClassVar[tuple[str, ...]] = ()
    # Whether the model's weights are loaded, unless the user says otherwise.
    needs_pretrained_model: ClassVar[bool] = True
    # Whether it stops if the weights rule out mean and std. Otherwise its plan only says so.
    needs_right_preprocessing: ClassVar[bool] = True

    def updated_from(self, settings: "Settings") -> Self:
        """``settings.task``, typed as this task. It has the values filled in since ``self``."""
        assert isinstance(settings.task, type(self))
        return settings.task

    def uses(self, key: Key) -> bool:
        """Whether that is one of its ``shared_keys``, or lies in one."""
        return section_of(key, self.shared_keys) is not None

    def checked(self, request: "Settings") -> "Settings":
        """``request`` in its standard spelling. Keys that contradict each other are refused."""
        return request

    def prefers_autocast(self) -> bool:
        """Whether ``precision=auto`` may choose bf16."""
        return False

    def load_networks(self, outline: "Settings", networks: "Networks") -> None:
        networks.load_model()

    def planned(self, outline: "Settings", probes: "Probes") -> "Settings":
        """``outline``, with a value for each automatic key."""
        return outline

    def stage_classes(self) -> Mapping[str, type["Stage"]]:
        """The stages of its own, by name."""
        return {}

    def stage_names(self) -> list[str]:
        """The default of ``stages``. A name is one of its own, or that of a module in stages/."""
        return list(self.stage_classes())

    def unused_keys(self, plan: "Settings") -> dict[str, str]:
        """The keys and sections that other values leave without effect, each with that cause."""
        return {}

    def effort_keys(self) -> set[str]:
        """The task's keys whose automatic values ``effort`` scales."""
        return set()

    def is_quick(self) -> bool:
        """Whether ``effort`` is so low that a result is judged on fewer images too."""
        return self.effort <= _QUICK_EFFORT

    def exit_status(self, summary: Mapping[str, Any]) -> int:
        """That of the command line, once the job has finished with this ``summary``."""
        return 0


def onnx_refusal(impossible: str) -> UserError:
    """The error for a task that cannot work on an ONNX file. ``impossible`` ends its sentence."""
    return UserError(
        f"an ONNX file can be inverted, calibrated and quantized, but not {impossible}"
    )


def task_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(tasks.__path__)]


def class_name(name: str) -> str:
    """What the class of a task or a stage is called."""
    return name.title().replace("_", "")


def task_class(name: str) -> type[Task]:
    """Its module is imported only now, since it may import PyTorch."""
    if name not in task_names():
        raise ValueError(f"its name must be one of {', '.join(task_names())}")
    return getattr(import_module(f"{tasks.__name__}.{name}"), class_name(name))


def _as_named_task(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    return task_class(str(values.get("name"))).model_validate(values)


class Settings(Options):
    """A whole job. A request may have any of these keys, and a plan has those that it uses."""

    task: Annotated[SerializeAsAny[Task], BeforeValidator(_as_named_task)]
    model: NetworkOptions = NetworkOptions()
    student: StudentOptions = StudentOptions()
    verifier: NetworkOptions = NetworkOptions()  # judges task=invert's images
    prior: NetworkOptions = NetworkOptions()  # lends its BatchNorm statistics to synthesis
    synthesis: Recipe = Recipe()
    statistics: StatisticsOptions = StatisticsOptions()
    jvp: JvpOptions = JvpOptions()
    eval: EvalOptions = EvalOptions()
    hardware: HardwareOptions = HardwareOptions()
    seed: StrictInt = 0
    precision: Literal["fp64", "fp32", "bf16", "fp16"] = AUTO  # bf16 where the hardware has it
    compile: StrictBool | Literal["cuda_graphs"] = AUTO  # the model, in synthesis. auto is false
    controls: StrictBool = False  # repeat a compression on noise and on real images
    share_real_images: StrictBool = False  # let the report and wandb show some of your images
    log_every: Count = 50  # in steps; the first and the last step are logged too
    dry_run: StrictBool = False  # check the model, print the plan, and write nothing

    def with_defaults(self, **defaults: Any) -> "Settings":
        """These settings, with ``defaults`` for the keys that are not set. Sections are dicts."""
        return validated(Settings, merged(defaults, self.given()))

    def with_values(self, **values: Any) -> "Settings":
        """These settings, with ``values`` also in the place of keys that are set."""
        return validated(Settings, merged(self.given(), values))

    def with_section(self, name: str, section: Tree) -> "Settings":
        """These settings, with nothing but ``section`` under ``name``."""
        return validated(Settings, self.given() | {name: section})
