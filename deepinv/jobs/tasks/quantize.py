"""``task=quantize``: write a file that computes in integers, after any pruning."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from deepinv.errors import UserError, setting
from deepinv.jobs import recipe_plan, training_plan
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.image_set_task import ImageSetTask
from deepinv.jobs.settings import Settings
from deepinv.options import AUTO, QuantizationOptions, StudentTraining, recipes
from deepinv.trees import Tree

if TYPE_CHECKING:
    from deepinv.jobs.networks import Networks
    from deepinv.jobs.probes import Probes

_FIRST_OPSET_WITH_4_BITS = 21
_IMAGES_PER_GPU = 64  # more would go unused by the quantizer's fits
_SHIFT_FOR_PRUNING = 0.125


class Quantize(QuantizationOptions, ImageSetTask, CompressionTask):
    """Post-training quantization, on images that the job makes first."""

    # How hard to try, in order. Each is made only if the best result so far is not good enough.
    attempts: Annotated[list[Literal["light", "full", "utmost"]], Field(min_length=1)] = AUTO
    recovery: StudentTraining = StudentTraining()  # the training after a cut by ratio

    original_name = "float"
    synthesis_keys = ("classes", "steps", "batch_size", "micro_batch")
    python_inputs = CompressionTask.python_inputs
    keeps_images = True
    cpu_pass_bytes = 16 * 10**8  # so that synthesis needs no more than the quantizer's fits

    def checked(self, request: Settings) -> Settings:
        self.check_controls(request)
        if self.weight_bits == 4 and self.opset and self.opset < _FIRST_OPSET_WITH_4_BITS:
            raise UserError(
                f"{setting('opset')}={self.opset} has no 4-bit type, which came with "
                f"{_FIRST_OPSET_WITH_4_BITS}"
            )
        if self.integer_only and self.exclude:
            raise UserError(
                f"{setting('exclude')} keeps layers in float, "
                f"which {setting('integer_only')} forbids"
            )
        if request.student.source == "pruned":
            request = self.with_ratio_of_student(request, self.name)
        return super().checked(request)

    def load_networks(self, outline: Settings, networks: "Networks") -> None:
        self.load_original(outline, networks)
        networks.check_repeatable("model")
        self.load_guides(outline, networks)

    def planned(self, outline: Settings, probes: "Probes") -> Settings:
        plan = outline
        if self.control == "none":
            plan = recipe_plan.with_source(plan, probes, self._usual_recipe(plan, probes))
        usual = self._usual_values(plan, probes)
        if self.control == "none":
            plan = self.with_images(plan, probes, usual, images_per_gpu=_IMAGES_PER_GPU)
        else:
            plan = plan.with_defaults(task=usual | {"flip": probes.allows_mirroring})
        if self.ratio:
            plan = self._with_recovery(plan, probes)
        return self.with_holdout(plan, probes)

    def _usual_recipe(self, plan: Settings, probes: "Probes") -> str:
        """The default recipe. For 8 bits, drawn images replace large ones that are slow to make."""
        if self.ratio:
            return "pruning"
        # Values for a recipe, a prior and a term of the user's own are all meant for synthesis.
        wants_synthesis = plan.synthesis.given() or probes.guidance.prior or probes.guidance.terms
        is_large = probes.side > recipe_plan.SMALL_SIDE
        if self.weight_bits == 8 and is_large and not wants_synthesis:
            return "drawn"
        return "calibration"

    def _usual_values(self, plan: Settings, probes: "Probes") -> Tree:
        """The defaults of the task's keys on a CPU."""
        is_drawn = plan.synthesis.source == "drawn"
        last_resort = [] if self.integer_only else ["utmost"]  # which leaves more layers in float
        attempts = ["full"] if self.min_fidelity is None else ["full", *last_resort]
        values = {"batch_size": 16, "shift": 0.1, "attempts": attempts}
        if self.ratio:  # pruning needs more images than calibration does, and cheaper ones
            values |= self.budget(images=512, steps=24) | {
                "batch_size": 64,
                "shift": _SHIFT_FOR_PRUNING,
            }
        elif self.weight_bits == 4:  # such weights are fitted to the images
            values |= self.budget(images=128, steps=96)
        elif is_drawn:
            values |= self.budget(images=32, steps=9 if probes.basis else 1)
            return values | {"attempts": ["light", "full", *last_resort]}
        else:  # 8-bit weights need little more than ranges
            values |= self.budget(images=64, steps=32)
        if is_drawn:
            values["steps"] = recipes()["drawn"]["steps"]
        return values

    def _with_recovery(self, plan: Settings, probes: "Probes") -> Settings:
        """``plan`` with the training after the cut, which shifts no further than synthesis does."""
        training, _ = training_plan.recovery(plan, probes, self.recovery, self.ratio)
        largest_shift = _SHIFT_FOR_PRUNING if self.shift == AUTO else self.shift
        training["shift"] = min(training["shift"], largest_shift)
        training["flip"] = self.updated_from(plan).flip
        plan = plan.with_defaults(task={"recovery": training})
        return training_plan.with_jvp(plan, probes, is_new_student=False)

    def stage_names(self) -> list[str]:
        if self.ratio:
            return ["images", "prune", "distill", "quantize", "judge", "export"]
        return ["images", "quantize", "judge", "export"]

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        unused = CompressionTask.unused_keys(self, plan) | ImageSetTask.unused_keys(self, plan)
        if not self.ratio:
            unused["task.recovery"] = f"{setting('ratio')}=null"
        if self.target == "litert":
            unused["task.opset"] = f"{setting('target')}=litert"
        return unused

    def effort_keys(self) -> set[str]:
        return {"steps", "images", "recovery"} if self.ratio else {"steps", "images"}

    def training(self) -> StudentTraining | None:
        return self.recovery if self.ratio else None

    def image_count(self) -> int:
        return self.images

    def remedies(self) -> list[str]:
        remedies = super().remedies()
        if self.weight_bits == 4:
            remedies.append(f"{setting('weight_bits')}=8")
        if self.integer_only:
            remedies.append(f"{setting('integer_only')}=false")
        return [*remedies, f"more {setting('images')} and {setting('steps')}"]
