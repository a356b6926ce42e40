"""``task=invert``: write labelled images that the model takes for its training data."""

from statistics import fmean
from typing import Any

from deepinv.errors import UserError, setting
from deepinv.images.datasets import batches
from deepinv.images.gallery import Gallery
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

Figures = dict[str, Any]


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
        is_large = probes.side >= recipe_plan.LARGE_SIDE
        if probes.basis == "statistics":
            steps = 250 if is_large else 190
        else:
            steps = 128 if is_large else 500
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

    def _figures_of_real_images(self, synthetic: Figures) -> Figures:
        assert self._real is not None
        evaluator = self._inversion.evaluator()
        for images, labels in batches(self._real, self._inversion.eval_batch_size, self.context):
            evaluator.add(images, labels)
        real = evaluator.compute()
        # Diversity differs by class, so it is averaged over those that were made.
        by_class = real["class_diversity"]
        comparable = [
            by_class[label] for label in synthetic["class_diversity"] if label in by_class
        ]
        return real | {"diversity": fmean(comparable)} if comparable else real

    def run(self, job: Job) -> StageResult:
        gallery = job.record.gallery or Gallery(self.setup.original.classes, is_synthetic=True)
        job.show(gallery)
        self._inversion.run(job, gallery, job.deliver)
        synthetic = self._inversion.synthetic.compute()
        controls = {"noise": self._inversion.noise.compute()}
        if self._real is not None:
            controls["real"] = self._figures_of_real_images(synthetic)

        def line(key: str, form: str, missing: str = "") -> str:
            text = missing if synthetic[key] is None else form.format(synthetic[key])
            beside = [
                f"{name} {form.format(figures[key])}"
                for name, figures in controls.items()
                if figures[key] is not None
            ]
            return f"{text} (controls: {', '.join(beside)})" if beside else text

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
                name: figures["gaps"]
                for name, figures in {"synthetic": synthetic, **controls}.items()
            },
        )
