"""What distillation, pruning and quantization share. This module loads without PyTorch."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from deepinv.compression.pool_schedule import PoolSchedule
from deepinv.errors import UserError, setting
from deepinv.jobs.judged_task import JudgedTask
from deepinv.jobs.recipe_plan import SYNTHESIS_KEYS
from deepinv.jobs.settings import Settings, onnx_refusal
from deepinv.options import AnyCase, Globs, Location, Ratio, StudentTraining, validated
from deepinv.synthesis.settings import SynthesisSettings

if TYPE_CHECKING:
    from deepinv.jobs.networks import Networks
    from deepinv.jobs.probes import Probes

USUAL_RATIO = 0.3


class CompressionTask(JudgedTask):
    """A task that makes images, changes a model with their help, and judges the result."""

    # The share of multiply-accumulates to prune, which for task=prune is 0.3 by default. auto looks
    # for the largest that passes, or that meets min_fidelity.
    ratio: Annotated[Ratio | Literal["auto"] | None, AnyCase] = None
    exclude: Globs = Field(default_factory=list)  # layers to keep out of pruning and quantization
    control: Literal["none", "noise", "pink", "real"] = "none"  # use those images instead
    data: Location | None = None  # real images for the real control
    own_images: Location | None = None  # a folder of a few unlabelled ones, to use beside the rest
    # Of the ONNX file. By default that of the model's own file, or else the oldest that serves.
    opset: Annotated[int, Field(strict=True, ge=13, le=26)] | None = None

    shared_keys = (*SYNTHESIS_KEYS, "jvp", "eval", "controls")
    python_inputs = ("images", "own_images", "terms")
    # The network that becomes the result: a copy of the "model", or a new "student".
    starts_from: ClassVar[str] = "model"
    # The task's keys that only synthesis uses, beside images.
    synthesis_keys: ClassVar[tuple[str, ...]] = ()

    def training(self) -> StudentTraining | None:
        """How the student or the pruned model is trained, if the job has one."""
        raise NotImplementedError

    def inherits_weights(self) -> bool:
        """Whether a new student starts from the original's weights, where they fit."""
        return False

    def image_count(self) -> int | None:
        """How many images the job learns from, unless it makes more as it goes."""
        raise NotImplementedError

    def synthesis_settings(self, plan: Settings) -> SynthesisSettings:
        raise NotImplementedError

    def pool_schedule(self, plan: Settings) -> PoolSchedule | None:
        """When the images are made, if they go into a replay pool."""
        return None

    def is_new_student(self) -> bool:
        return self.starts_from == "student"

    def is_trained(self) -> bool:
        return self.training() is not None

    def is_pruned(self) -> bool:
        return "prune" in self.stages

    def remedies(self) -> list[str]:
        lower = f"a lower {setting('ratio')}"
        if self.ratio == "auto":
            return [f"{lower} than the one that was found"]
        return [lower] if self.ratio else []

    def check_controls(self, request: Settings) -> None:
        control, controls = setting("control"), f"{setting('controls')}=true"
        lacks_data = self.control == "real" and not self.data
        has_idle_data = self.data and self.control != "real" and not request.controls
        if lacks_data or has_idle_data:
            raise UserError(
                f"{control}={self.control} with {setting('data')}={self.data or 'null'}: real "
                f"training images are for {controls} or {control}=real, which needs them. To "
                f"score on a folder, set {setting('eval_data')}"
            )
        if request.controls and self.control != "none":
            raise UserError(f"{controls} already includes {control}={self.control}")

    def with_ratio_of_student(self, request: Settings, name: str) -> Settings:
        """``request`` for the task ``name``, in which ``student=pruned`` is spelled as a ratio."""
        student = request.student
        if student.name or student.factory or student.weights:
            raise UserError("student=pruned is cut from the model, and takes only a ratio")
        if student.ratio and self.ratio not in (None, student.ratio):
            raise UserError(f"student.ratio={student.ratio} and task.ratio={self.ratio} differ")
        tree = request.given()
        tree["task"] |= {"name": name, "ratio": self.ratio or student.ratio or USUAL_RATIO}
        tree["student"] = student.model_dump(exclude_unset=True, exclude={"source", "ratio"})
        return validated(Settings, tree)

    def load_original(self, outline: Settings, networks: "Networks") -> None:
        if outline.model.source == "onnx" and self.ratio:
            raise onnx_refusal("pruned or trained")
        has_other_images = self.control != "none" or outline.synthesis.data is not None
        networks.load_model_to_export(may_be_random=has_other_images)

    def with_holdout(self, plan: Settings, probes: "Probes") -> Settings:
        if probes.has_image_tensor and self.control != "none":
            raise UserError("images is a tensor, so neither a control nor a folder can replace it")
        return super().with_holdout(plan, probes)

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.training() is None:
            unused |= dict.fromkeys(["jvp", "eval.every"], f"task={self.name}")
        elif plan.jvp.kind == "none":
            keys = ["jvp.weight", "jvp.every", "jvp.output_scale"]
            unused |= dict.fromkeys(keys, f"{setting('jvp_kind')}=none")
        if self.control != "none":
            cause = f"{setting('control')}={self.control}"
            keys = ["synthesis", "compile", "statistics.scope", "statistics.carry"]
            unused |= dict.fromkeys([*keys, "statistics.first_layer_weight"], cause)
        elif not plan.synthesis.is_optimised:
            cause = f"{setting('synthesis')}={plan.synthesis.source}"
        else:
            return unused
        unused |= {f"task.{key}": cause for key in self.synthesis_keys}
        if not (self.control == "real" or plan.controls):  # or it sizes the real control
            unused["task.images"] = cause
        return unused
