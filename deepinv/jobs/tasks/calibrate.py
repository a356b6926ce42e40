"""``task=calibrate``: write a calibration set for another quantization toolchain."""

from functools import partial
from typing import Annotated, Literal

from deepinv.errors import setting, warn
from deepinv.images.folders import write_array, write_list
from deepinv.images.loading import check_channels
from deepinv.jobs import recipe_plan, timing
from deepinv.jobs.image_set_task import ImageSetTask
from deepinv.jobs.job import Job
from deepinv.jobs.networks import Networks
from deepinv.jobs.probes import Probes
from deepinv.jobs.record import ImageSet
from deepinv.jobs.settings import Settings
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.options import AUTO, AnyCase, recipes
from deepinv.synthesis.image_sets import Inversion

_IMAGES_PER_GPU = 64  # other toolchains ask for a few hundred in all
# Images are good enough if their gap is at most this share of white noise's.
_MAX_SHARE_OF_NOISE_GAP = 0.5
# Without statistics to judge by, the model must see this percentage of them as their class.
_MIN_ACCURACY = 75.0


class Calibrate(ImageSetTask):
    """The images are saved as files, and as one array that the network takes as it is."""

    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] = AUTO  # as the network or file takes it

    shared_keys = (*recipe_plan.SYNTHESIS_KEYS, "eval.batch_size")

    def load_networks(self, outline: Settings, networks: Networks) -> None:
        networks.load_model(shares_weights=True)
        self.load_guides(outline, networks)

    def planned(self, outline: Settings, probes: Probes) -> Settings:
        plan = recipe_plan.with_source(outline, probes, "calibration")
        layout = "nhwc" if getattr(probes.model.network, "is_nhwc", False) else "nchw"
        usual = self.budget(images=128, steps=32) | {
            "batch_size": 16,
            "shift": 0.1,
            "layout": layout,
        }
        if plan.synthesis.source == "drawn":
            usual["steps"] = recipes()["drawn"]["steps"]
        return self.with_images(plan, probes, usual, images_per_gpu=_IMAGES_PER_GPU)

    def stage_classes(self) -> dict[str, type[Stage]]:
        return {"calibrate": CalibrateStage}


class CalibrateStage(Stage):
    """Delivers the images, and adds the list and the array that other toolchains read."""

    task: Calibrate

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        check_channels(setup.original.input_size)
        guidance = setup.guidance
        self._settings = self.task.synthesis_settings(self.plan)
        self._inversion = Inversion(
            self._settings,
            guidance,
            self.context,
            eval_batch_size=self.plan.eval.batch_size,
            student=setup.networks.get("student"),
        )
        self.steps = self._inversion.steps
        self.image_set = ImageSet(self.task.images)
        self._is_drawn = self.plan.synthesis.source == "drawn"
        self.image_source = guidance.described(self._is_drawn)

    def seconds(self) -> float:
        student = self.setup.networks.get("student")
        return timing.synthesis_seconds(self._settings, self.setup.guidance, self.context, student)

    def _quality_warning(self) -> str | None:
        """Why the finished images cannot stand in for real ones, if so."""
        made, noise = self._inversion.synthetic.compute(), self._inversion.noise.compute()
        if self.setup.probes.basis == "classes":
            accuracy = made["model_accuracy"]
            if accuracy is not None and accuracy < _MIN_ACCURACY:
                return f"the model sees only {accuracy:.0f}% of the images as their class"
        elif made["gap"] > _MAX_SHARE_OF_NOISE_GAP * noise["gap"]:
            gaps = f"gap {made['gap']:.2f}, noise {noise['gap']:.2f}"
            return f"the images did not reach the statistics ({gaps})"
        return None

    def _gap_result(self) -> StageResult:
        """The gaps of the images and of noise, with a warning if the images are poor."""
        if self.setup.probes.basis is None:  # the model has nothing to measure them by
            return StageResult(summary={"gap": None})
        if not self._is_drawn and (finding := self._quality_warning()):
            warn(f"{finding}. Raise {setting('steps')}")
        made, noise = self._inversion.synthetic.moments, self._inversion.noise.moments
        controls = {"noise": {"gap": noise.gap, "gaps": noise.gaps}}
        return StageResult(
            summary={"gap": made.gap, "gaps": made.gaps, "controls": controls},
            lines={"gap": f"{made.gap:.3f} (control: noise {noise.gap:.3f})"},
            gaps=self._inversion.gaps(),
        )

    def run(self, job: Job) -> StageResult:
        model, count, layout = self.setup.original, self.task.images, self.task.layout
        gallery = job.synthetic_gallery(model.classes)
        self._inversion.run(job, gallery, job.deliver)
        return StageResult(
            summary={"images": count, "layout": layout, "image_source": self.image_source},
            lines={
                "images": f"{count:,} from {self.image_source}, in images/ and listed in "
                "calibration.txt",
                "array": f"calibration.npy: float32, {layout}, normalised as the network takes it",
            },
            files={
                "calibration.txt": partial(write_list, count),
                "calibration.npy": partial(write_array, count, model, layout),
            },
        ).followed_by(self._gap_result())
