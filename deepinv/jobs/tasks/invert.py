"""``task=invert``: write labelled images that the model takes for its training data."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

from deepinv.errors import UserError, setting
from deepinv.images.datasets import batches
from deepinv.images.loading import read_eval_images
from deepinv.jobs import recipe_plan, timing
from deepinv.jobs.image_set_task import ImageSetTask
from deepinv.jobs.job import Job
from deepinv.jobs.networks import Networks
from deepinv.jobs.probes import Probes
from deepinv.jobs.record import ImageSet
from deepinv.jobs.settings import Settings
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.synthesis.image_sets import Inversion

# The steps of a group at an effort of 1, by what shapes the images and by their size.
_STEPS_WITH_STATISTICS = {"small": 190, "large": 250}
_STEPS_WITHOUT_STATISTICS = {"small": 500, "large": 128}

Scores = dict[str, Any]  # of one set of images, as ``ImageEvaluator.compute`` returns them


def _report_line(
    synthetic: Scores, controls: Mapping[str, Scores], key: str, template: str, missing: str = ""
) -> str:
    """The score ``key`` of the synthetic images, or else ``missing``, beside the controls'."""
    text = missing if synthetic[key] is None else template.format(synthetic[key])
    control_texts = [
        f"{name} {template.format(scores[key])}"
        for name, scores in controls.items()
        if scores[key] is not None
    ]
    return f"{text} (controls: {', '.join(control_texts)})" if control_texts else text


class Invert(ImageSetTask):
    """Model inversion (Yin et al. 2020)."""

    shared_keys = (*recipe_plan.SYNTHESIS_KEYS, "verifier", "eval.data", "eval.batch_size")

    def load_networks(self, outline: Settings, networks: Networks) -> None:
        networks.load_model(shares_weights=True)
        networks.check_runs_in_pytorch()
        networks.load_verifier()
        self.load_guides(outline, networks)

    def planned(self, outline: Settings, probes: Probes) -> Settings:
        if probes.basis is None and probes.guidance.no_output_gradient:
            cause = probes.guidance.no_output_gradient
            raise UserError(f"the model gives its images no gradient, because {cause}")
        if probes.basis is None:
            raise UserError(
                "the model has neither BatchNorm statistics nor classes, so nothing shapes its "
                f"images. Borrow another network's statistics with {setting('prior')}=, or give "
                f"measured ones as {setting('statistics_targets')}"
            )
        size = "large" if probes.side >= recipe_plan.LARGE_SIDE else "small"
        if probes.basis == "statistics":
            steps = _STEPS_WITH_STATISTICS[size]
        else:
            steps = _STEPS_WITHOUT_STATISTICS[size]
        steps = max(1, round(self.effort * steps))
        usual = {"images": 32, "steps": steps, "batch_size": 32, "shift": 0.1}
        plan = recipe_plan.with_source(outline, probes, "pixels")
        return self.with_images(plan, probes, usual, images_per_gpu=None)

    def stage_classes(self) -> dict[str, type[Stage]]:
        return {"invert": InvertStage}

    def effort_keys(self) -> set[str]:
        return {"steps"}


class InvertStage(Stage):
    """Delivers the images, and judges them beside noise and any real images."""

    task: Invert

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        model, context = setup.original, self.context
        with context.world.sync_errors():
            self._real = read_eval_images(self.plan.eval.data, model, context)
        self._settings = self.task.synthesis_settings(self.plan)
        self._inversion = Inversion(
            self._settings,
            setup.guidance,
            context,
            eval_batch_size=self.plan.eval.batch_size,
            verifier=setup.networks.get("verifier"),
            student=setup.networks.get("student"),
        )
        self.steps = self._inversion.steps
        self.image_source = setup.guidance.described(self.plan.synthesis.source == "drawn")
        self.image_set = ImageSet(
            self.task.images, model.classes if model.kind.has_classes else None
        )

    def seconds(self) -> float:
        student = self.setup.networks.get("student")
        return timing.synthesis_seconds(self._settings, self.setup.guidance, self.context, student)

    def _scores_of_real_images(self, synthetic: Scores) -> Scores:
        assert self._real is not None
        evaluator = self._inversion.evaluator()
        for images, labels in batches(self._real, self._inversion.eval_batch_size, self.context):
            evaluator.add(images, labels)
        real = evaluator.compute()
        # Diversity differs by class, so it is averaged over the classes that were synthesised.
        by_class = real["class_diversity"]
        comparable = [
            by_class[label] for label in synthetic["class_diversity"] if label in by_class
        ]
        if comparable:
            real["diversity"] = fmean(comparable)
        return real

    def run(self, job: Job) -> StageResult:
        gallery = job.synthetic_gallery(self.setup.original.classes)
        self._inversion.run(job, gallery, job.deliver)
        synthetic = self._inversion.synthetic.compute()
        controls = {"noise": self._inversion.noise.compute()}
        if self._real is not None:
            controls["real"] = self._scores_of_real_images(synthetic)

        line = partial(_report_line, synthetic, controls)
        return StageResult(
            summary={
                "image_source": self.image_source,
                "images": self.task.images,
                **synthetic,
                "eval_images": 0 if self._real is None else len(self._real.labels),
                "controls": controls,
            },
            lines={
                "images": f"{self.task.images:,} in images/",
                "verifier": line("verifier_accuracy", "{:.1f}%", "none; name one with verifier="),
                "model": line("model_accuracy", "{:.1f}%", "has no classes"),
                "diversity": line("diversity", "{:.3f}", "needs two images of a class"),
                "gap": line("gap", "{:.3f}"),
            },
            gaps={
                name: scores["gaps"]
                for name, scores in {"synthetic": synthetic, **controls}.items()
            },
        )
