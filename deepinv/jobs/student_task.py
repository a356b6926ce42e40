"""What distillation and pruning share: a network that learns from a pool of images.

This module loads without PyTorch.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import StrictBool, model_validator

from deepinv.compression.pool_schedule import PoolSchedule
from deepinv.errors import UserError, setting
from deepinv.jobs import recipe_plan
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.settings import Settings
from deepinv.options import AUTO, Count, ImageCount, Share, StudentTraining, recipes
from deepinv.synthesis.settings import DRAWN_SHIFT, SynthesisSettings, are_groups_independent

if TYPE_CHECKING:
    from deepinv.jobs.probes import Probes

_POOL_ON_EACH_DEVICE = 16_384  # images
_FEWEST_ROUNDS = 4  # so that the images can follow what the student has yet to learn
_GROUPS_ON_A_CPU = 8  # in a round: one or more for each of up to 8 ranks
_CPU_PASS_BYTES = 6 * 10**9  # of activations
_DRAWN_PIXELS = 2**25  # in all drawn images, which are made before the first step
_MIN_DRAWN_IMAGES = 64
_MAX_DRAWN_IMAGES = 4096


class StudentTask(StudentTraining, CompressionTask):
    """A task that trains a network on images that are synthesised in rounds."""

    # How many to make before the first step. online, or null, makes a group every few steps.
    images: ImageCount | Literal["online"] = AUTO
    head_start: Share = 0.25  # of online groups, the share that is made before the first step
    pool_size: Count = AUTO  # of online images, how many of the latest are kept
    # In synthesis, the most images that a rank passes through the model at once.
    micro_batch: Count | None = None
    inherit: StrictBool = AUTO  # start from the teacher's weights, if the student is untrained
    autocast: StrictBool = True  # whether precision=auto may choose bf16

    synthesis_keys = ("head_start", "pool_size", "micro_batch")

    @model_validator(mode="before")
    @classmethod
    def _null_is_online(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("images", AUTO) is None:
            return {**values, "images": "online"}
        return values

    def checked(self, request: Settings) -> Settings:
        self.check_controls(request)
        if request.student.source == "pruned":
            request = self.with_ratio_of_student(request, "prune")
            return request.task.checked(request)
        if request.student.ratio:
            raise UserError(f"student.ratio={request.student.ratio} is for student=pruned")
        if self.ratio == "auto" and self.images == "online":
            raise UserError(
                f"{setting('ratio')}=auto tries each cut on the same images, so "
                f"{setting('images')} must be a number"
            )
        return request

    def prefers_autocast(self) -> bool:
        return self.autocast

    def with_images(self, plan: Settings, probes: "Probes", usual_recipe: str) -> Settings:
        """``plan``, which has the training's values, with all that making the images takes."""
        if self.flip == AUTO:
            plan = plan.with_defaults(task={"flip": probes.allows_mirroring})
        if self.control != "none":
            return plan
        plan = recipe_plan.with_source(plan, probes, usual_recipe)
        if plan.synthesis.source == "drawn":
            return self._with_drawn_images(plan, probes)
        if plan.synthesis.is_optimised:
            plan = self._with_rounds(plan, probes)
        return recipe_plan.with_recipe_values(plan, probes)

    def _with_drawn_images(self, plan: Settings, probes: "Probes") -> Settings:
        """``plan`` for drawn images. They are all made at the start, so online becomes a count."""
        if self.updated_from(plan).images == "online":
            count = _DRAWN_PIXELS // math.prod(probes.model.input_size[1:])
            count = max(_MIN_DRAWN_IMAGES, min(_MAX_DRAWN_IMAGES, count))
            plan = plan.with_values(task={"images": count})
        group_size = max(2, recipe_plan.drawn_group_size(probes))
        plan = plan.with_defaults(synthesis={"batch_size": group_size})
        return recipe_plan.with_recipe_values(plan, probes)

    def _with_rounds(self, plan: Settings, probes: "Probes") -> Settings:
        """``plan`` with the size and the frequency of the rounds of synthesis.

        More GPUs make more images: more groups in a round, or a larger one that all share.
        """
        usual, devices = recipes()[plan.synthesis.recipe], max(1, plan.hardware.gpus)
        is_independent = are_groups_independent(plan.synthesis, plan.statistics)
        if is_independent:
            rounds = {
                "batch_size": usual["batch_size"],
                "every": math.ceil(usual["every"] / devices),
            }
        else:
            rounds = {"batch_size": usual["batch_size"] * devices, "every": usual["every"]}
        plan = plan.with_defaults(synthesis=rounds)

        group_size = plan.synthesis.batch_size
        on_one_rank = group_size if is_independent else math.ceil(group_size / devices)
        pass_size = recipe_plan.images_per_pass(plan, probes, on_one_rank, _CPU_PASS_BYTES)
        pool_size = _POOL_ON_EACH_DEVICE * devices
        plan = plan.with_defaults(task={"micro_batch": pass_size, "pool_size": pool_size})

        task = self.updated_from(plan)
        task._check_state_size(plan, probes)
        groups = task._groups_per_round(plan, pass_size) if is_independent else 1
        return plan.with_defaults(synthesis={"groups": groups})

    def _online_groups(self, plan: Settings) -> int:
        """How many groups of images are made over the whole training."""
        return math.ceil(self.steps / plan.synthesis.every)

    def _groups_per_round(self, plan: Settings, pass_size: int | None) -> int:
        """Enough groups for a full pass on every GPU, as far as the rounds and the pool allow."""
        gpus, group_size = plan.hardware.gpus, plan.synthesis.batch_size
        groups_in_half_pool = self.pool_size // group_size // 2
        limit = max(1, min(self._online_groups(plan) // _FEWEST_ROUNDS, groups_in_half_pool))
        if not gpus:
            power_of_two = 2 ** int(math.log2(limit))
            return min(_GROUPS_ON_A_CPU, power_of_two)
        groups_per_pass = (pass_size or 0) // group_size
        return gpus * max(1, min(groups_per_pass, limit // gpus))

    def _check_state_size(self, plan: Settings, probes: "Probes") -> None:
        group_size, count = plan.synthesis.batch_size, self.image_count()
        if count is None:
            count = min(self.pool_size, self._online_groups(plan) * group_size)
            cause = f"{setting('pool_size')}={self.pool_size}"
        else:
            cause = f"{setting('images')}={count}"
        in_making = f"{setting('synthesis_batch_size')}={group_size}", group_size
        recipe_plan.check_state_size(probes, kept=(cause, count), in_making=in_making)

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        unused = super().unused_keys(plan)
        if self.ratio:  # a pruned model keeps its statistics, and has no adapters
            unused |= dict.fromkeys(["task.sync_batchnorm", "task.hint_every"], "task=prune")
        online_keys = ["synthesis.every", "synthesis.groups", "task.head_start", "task.pool_size"]
        if plan.synthesis.source == "drawn":
            keys = [*online_keys, "task.micro_batch", "synthesis.terms.disagreement"]
            return dict.fromkeys(keys, f"{setting('synthesis')}=drawn") | unused
        if self.image_count() is not None:
            return unused | dict.fromkeys(online_keys, f"{setting('images')}={self.images}")
        return unused

    def effort_keys(self) -> set[str]:
        return {"steps"} if self.image_count() is None else {"steps", "images"}

    def training(self) -> StudentTraining:
        return self

    def image_count(self) -> int | None:
        return self.images if isinstance(self.images, int) else None

    def pool_schedule(self, plan: Settings) -> PoolSchedule | None:
        recipe, count = plan.synthesis, self.image_count()
        if recipe.source == "drawn":
            return None
        if count is not None:
            groups = math.ceil(count / recipe.batch_size)
            return PoolSchedule(
                capacity=count, groups=groups, warmup_groups=recipe.warmup_rounds, head_start=groups
            )
        groups = self._online_groups(plan)
        # More than the pool holds would be overwritten before the student's first step.
        max_extra_groups = max(0, self.pool_size // recipe.batch_size - 1)
        return PoolSchedule(
            capacity=min(self.pool_size, groups * recipe.batch_size),
            groups=groups,
            warmup_groups=recipe.warmup_rounds,
            head_start=1 + min(max_extra_groups, int(self.head_start * groups)),
            every=recipe.every,
            groups_per_round=recipe.groups,
            is_sharded=not self.ratio,  # in a pruning's fits, each rank samples by itself
        )

    def synthesis_settings(self, plan: Settings) -> SynthesisSettings:
        recipe, schedule = plan.synthesis, self.pool_schedule(plan)
        if schedule is None:
            images, shift = int(self.images), DRAWN_SHIFT
        else:
            images = (schedule.warmup_groups + schedule.groups) * recipe.batch_size
            shift = self.shift
        return SynthesisSettings(
            recipe=recipe,
            statistics=plan.statistics,
            images=images,
            group_size=recipe.batch_size,
            steps=recipe.steps,
            shift=shift,
            flip=self.flip,
            micro_batch=self.micro_batch,
            groups_at_once=recipe.groups if self.image_count() is None else None,
            compile=plan.compile,
        )

    def remedies(self) -> list[str]:
        return [f"more {setting('steps')}", *super().remedies()]
