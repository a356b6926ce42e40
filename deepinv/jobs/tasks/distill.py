"""``task=distill``: train a new student to answer as the model does."""

from typing import TYPE_CHECKING

from deepinv.errors import UserError, setting
from deepinv.jobs import training_plan
from deepinv.jobs.recipe_plan import CIFAR_SIDE
from deepinv.jobs.settings import Settings, onnx_refusal
from deepinv.jobs.student_task import StudentTask
from deepinv.options import AUTO

if TYPE_CHECKING:
    from deepinv.jobs.networks import Networks
    from deepinv.jobs.probes import Probes

_BUNDLED_STUDENT = {"source": "fashion", "name": "slim"}
_BUNDLED_SIZE = (1, 28, 28)
_BUNDLED_CLASSES = 10


def _planned_as_pruning(outline: Settings, probes: "Probes") -> Settings:
    """The plan of ``task=prune`` with the same keys, which takes the place of a distillation."""
    probes.note("No student is named, so it is cut from the model, as by task=prune")
    pruning = outline.with_values(task={"name": "prune"})
    pruning = pruning.task.checked(pruning)
    return pruning.task.planned(pruning, probes)


class Distill(StudentTask):
    """Knowledge distillation on synthetic images.

    If no student is named, it takes the bundled one where that fits, and otherwise prunes.
    """

    starts_from = "student"

    def load_networks(self, outline: Settings, networks: "Networks") -> None:
        self.load_original(outline, networks)
        if outline.student.source == "onnx":
            raise onnx_refusal("trained")
        model = networks.model
        fits_bundled = model.input_size == _BUNDLED_SIZE and len(model.classes) == _BUNDLED_CLASSES
        if "student" in networks.modules or outline.student.source != AUTO:
            networks.load_student(outline.student, will_train=True)
        elif fits_bundled:
            bundled = outline.with_defaults(student=_BUNDLED_STUDENT).student
            networks.load_student(bundled, will_train=True)
        elif outline.model.source == "onnx":
            raise UserError("no student can be cut from an ONNX file. Name one, as in student=timm")
        networks.check_repeatable("student" if "student" in networks.by_role else "model")
        networks.load_prior()

    def planned(self, outline: Settings, probes: "Probes") -> Settings:
        networks = probes.networks
        if "student" not in networks.by_role:
            return _planned_as_pruning(outline, probes)
        if self.ratio:
            raise UserError(
                f"{setting('ratio')}={self.ratio} is for pruning, and not for a student"
            )
        plan = outline
        if "student" not in networks.modules and plan.student.source == AUTO:
            plan = plan.with_defaults(student=_BUNDLED_STUDENT)
        plan = plan.with_defaults(task=training_plan.student_training(plan, probes, self))
        plan = plan.with_defaults(task={"images": "online", "inherit": networks.is_student_fresh})
        plan = training_plan.with_jvp(plan, probes, is_new_student=True)
        # Images below CIFAR's size are centred glyphs and icons, which no colour field resembles.
        recipe = "generator" if probes.side < CIFAR_SIDE else "fields"
        plan = self.with_images(plan, probes, recipe)
        return self.with_holdout(plan, probes)

    def stage_names(self) -> list[str]:
        return ["images", "distill", "judge", "export"]

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        unused = super().unused_keys(plan) | {"task.exclude": "task=distill"}
        if not self.feature_weight:
            unused["task.hint_every"] = f"{setting('feature_weight')}=0"
        return unused

    def inherits_weights(self) -> bool:
        return self.inherit

    def remedies(self) -> list[str]:
        return [*super().remedies(), "a larger student"]
