"""What the tasks share that synthesise a fixed number of images. It loads without PyTorch."""

import math
from typing import TYPE_CHECKING, ClassVar

from deepinv.errors import UserError, setting
from deepinv.jobs import recipe_plan
from deepinv.jobs.settings import Settings, Task
from deepinv.options import AUTO, MAX_BATCH_SIZE, ImageSetOptions, RoundOptions, recipes
from deepinv.synthesis.settings import DRAWN_SHIFT, SynthesisSettings, are_groups_independent
from deepinv.trees import Tree

if TYPE_CHECKING:
    from deepinv.jobs.networks import Networks
    from deepinv.jobs.probes import Probes


class ImageSetTask(ImageSetOptions, Task):
    """A task that makes ``images`` images in its first steps."""

    python_inputs: ClassVar[tuple[str, ...]] = ("terms",)
    # The most bytes of activations for one pass on a CPU, without autocast.
    cpu_pass_bytes: ClassVar[int] = 6 * 10**9
    # Whether the job keeps its images in its checkpoint, rather than as files.
    keeps_images: ClassVar[bool] = False

    def checked(self, request: Settings) -> Settings:
        if keys := RoundOptions.model_fields.keys() & request.synthesis.model_fields_set:
            key = min(keys)
            raise UserError(
                f"{setting(f'synthesis_{key}')}={getattr(request.synthesis, key)} is for the "
                f"rounds of a distillation. This job has {setting('steps')} and "
                f"{setting('batch_size')}"
            )
        return request

    def prefers_autocast(self) -> bool:
        return True

    def load_guides(self, outline: Settings, networks: "Networks") -> None:
        """The prior, and the trained student that a disagreement term needs."""
        student, recipe = outline.student, outline.synthesis
        weight = recipe.terms.disagreement.weight
        is_trained = "student" in networks.modules or student.pretrained or student.weights
        if weight not in (AUTO, 0) and not is_trained:
            raise UserError(
                f"{setting('synthesis_terms')}.disagreement.weight={weight} needs a trained "
                "student to disagree with. Give student.weights, or student.pretrained=true"
            )
        if weight == AUTO and "terms" in recipes().get(recipe.recipe, {}):
            weight = recipes()[recipe.recipe]["terms"]["disagreement"]["weight"]
        if is_trained and weight not in (AUTO, 0):
            networks.load_student(student, will_train=False)
        networks.load_prior()

    def budget(self, *, images: int, steps: int) -> Tree:
        """So many ``images`` of so many ``steps``, which share the effort."""
        factor = math.sqrt(self.effort)
        return {"images": max(1, round(images * factor)), "steps": max(1, round(steps * factor))}

    def with_images(
        self, plan: Settings, probes: "Probes", usual: Tree, *, images_per_gpu: int | None
    ) -> Settings:
        """``plan``, whose source is chosen, with all that making the images takes.

        ``usual`` has the task's values on a CPU. Each GPU gets at least ``images_per_gpu`` images,
        or by default a full pass.
        """
        plan = recipe_plan.with_recipe_values(plan, probes)
        if self.flip == AUTO:
            usual = usual | {"flip": probes.allows_mirroring}
        if plan.synthesis.source == "drawn":
            drawn = {"batch_size": recipe_plan.drawn_group_size(probes), "shift": DRAWN_SHIFT}
            usual = usual | drawn
        if not plan.synthesis.is_optimised:
            return plan.with_defaults(task=usual)

        group_size = usual["batch_size"] if self.batch_size == AUTO else self.batch_size
        pass_size = None
        if plan.synthesis.source != "drawn":
            pass_size = recipe_plan.images_per_pass(plan, probes, group_size, self.cpu_pass_bytes)
        full_pass = max(pass_size or 0, group_size)
        on_all_gpus = plan.hardware.gpus * min(full_pass, images_per_gpu or full_pass)
        usual = usual | {"images": max(usual["images"], on_all_gpus), "micro_batch": pass_size}
        if not are_groups_independent(plan.synthesis, plan.statistics):  # all ranks share each
            usual["batch_size"] = max(usual["batch_size"], min(on_all_gpus, MAX_BATCH_SIZE))
        plan = plan.with_defaults(task=usual)

        images, group_size = self.updated_from(plan).images, self.updated_from(plan).batch_size
        recipe_plan.check_state_size(
            probes,
            kept=(f"{setting('images')}={images}", images if self.keeps_images else 0),
            in_making=(f"{setting('batch_size')}={group_size}", min(group_size, images)),
        )
        return plan

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        keys = [f"synthesis.{key}" for key in RoundOptions.model_fields]
        if not plan.student.input_size:  # none was loaded
            keys.append("synthesis.terms.disagreement")
        unused = dict.fromkeys(keys, f"task={self.name}")
        if plan.synthesis.source == "drawn":
            unused["task.micro_batch"] = f"{setting('synthesis')}=drawn"
        return unused

    def effort_keys(self) -> set[str]:
        return {"steps", "images"}

    def synthesis_settings(self, plan: Settings) -> SynthesisSettings:
        if not plan.synthesis.is_optimised:
            raise UserError(
                f"{setting('synthesis')}={plan.synthesis.source} makes no images, and this job "
                "needs new ones"
            )
        return SynthesisSettings(
            recipe=plan.synthesis,
            statistics=plan.statistics,
            images=self.images,
            group_size=self.batch_size,
            steps=self.steps,
            shift=self.shift,
            flip=self.flip,
            classes=self.classes,
            micro_batch=self.micro_batch,
            compile=plan.compile,
        )
