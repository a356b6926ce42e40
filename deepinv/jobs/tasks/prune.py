"""``task=prune``: remove whole channels from the model, and let it recover."""

from typing import TYPE_CHECKING

from deepinv.jobs import training_plan
from deepinv.jobs.compression_task import USUAL_RATIO
from deepinv.jobs.settings import Settings
from deepinv.jobs.student_task import StudentTask

if TYPE_CHECKING:
    from deepinv.jobs.networks import Networks
    from deepinv.jobs.probes import Probes


class Prune(StudentTask):
    """The student is the model itself, less the share ``ratio`` of its arithmetic."""

    def checked(self, request: Settings) -> Settings:
        return super().checked(request).with_defaults(task={"ratio": USUAL_RATIO})

    def load_networks(self, outline: Settings, networks: "Networks") -> None:
        self.load_original(outline, networks)
        networks.check_repeatable("model")
        networks.load_prior()

    def planned(self, outline: Settings, probes: "Probes") -> Settings:
        training, images = training_plan.recovery(outline, probes, self, self.ratio)
        plan = outline.with_defaults(task=training | {"images": images})
        plan = training_plan.with_jvp(plan, probes, is_new_student=False)
        plan = self.with_images(plan, probes, "pruning")
        return self.with_holdout(plan, probes)

    def stage_names(self) -> list[str]:
        return ["images", "prune", "distill", "judge", "export"]

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        return super().unused_keys(plan) | {"task.inherit": "task=prune"}
