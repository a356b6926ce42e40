"""Set the compressed model beside its original, and give the verdict."""

from typing import Any

import torch

from deepinv.compression.holdout import drawn_set
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import UserError, error_context, setting, warn
from deepinv.evaluation.accuracy import beats_chance
from deepinv.evaluation.fidelity import Agreement, Comparison
from deepinv.evaluation.verdict import FEWEST_HELD_BACK, NEW_STUDENT, Evidence, Verdict, decide
from deepinv.events.job import Job
from deepinv.images.datasets import Images, has_labels
from deepinv.images.loading import are_labels_guessed
from deepinv.images.provenance import has_synthetic
from deepinv.imports import resolve
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.modules.copies import frozen
from deepinv.options import CompressionOptions
from deepinv.reporting.changes import changes
from deepinv.reporting.report import VerdictSection
from deepinv.synthesis.refinement import STEPS


class Judge(Stage):
    """Scores ``state.models``. The real evidence is checked at once, to show a fault early."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        state.is_judged = True
        options, data = state.plan.eval, state.baselines.eval_images
        if options.metric is not None and options.data is None:
            raise UserError(f"{setting('eval_metric')} needs the images in {setting('eval_data')}")
        self._task = state.plan.task_as(CompressionOptions)
        self._is_new_student = self._task.name == "distill"
        self._is_real = data is not None and not has_synthetic(data)
        self._trusts_labels = (
            data is not None
            and self._is_real
            and has_labels(data)
            and not are_labels_guessed(data, state.original)
            and beats_chance(state.original, data, state.context, options.batch_size)
        )
        self._original_metric = self._metric(state.original)

    def seconds(self) -> float:
        state, real = self.state, self.state.baselines.eval_images
        passes = (3 * STEPS + 2) * state.plan.eval.holdout
        return (passes + (0 if real is None else 2 * len(real.labels))) * state.forward_seconds()

    def announce(self, job: Job) -> None:
        state, options = self.state, self.state.plan.eval
        if state.baselines.eval_images is not None and not self._is_real:
            warn(
                f"{setting('eval_data')} holds synthetic images, so it does not decide the verdict"
            )
        if not self._is_real and (self._is_new_student or options.holdout < FEWEST_HELD_BACK):
            few = f"{setting('eval_holdout')} is below {FEWEST_HELD_BACK}"
            cause = NEW_STUDENT if self._is_new_student else few
            job.say(
                f"The result cannot pass, and will be unverified at best: {cause}. {self._wish(0)}"
            )

    def _wish(self, given: int) -> str:
        count = max(self.state.original.kind.fewest_images, 4 * given)
        images = f"{count:,} or more real images, labelled or not"
        return f"To check it, give {images}, as {setting('eval_data')}."

    def _metric(self, model: Any) -> float | None:
        """The user's own score of ``model``, which rank 0 computes."""
        options, world, value = self.state.plan.eval, self.state.context.world, None
        if (metric := options.metric) is None:
            return None
        with (
            world.sync_errors(),
            error_context(setting("eval_metric")),
            torch.no_grad(),
            frozen(model),
        ):
            if world.is_main:
                function = resolve(metric) if isinstance(metric, str) else metric
                is_whole = self.state.quantizes and model is self.state.original
                shown = model.with_tail() if is_whole else model.for_user()
                value = float(function(shown, options.data))
        return broadcast_object(value, world.host_group)

    def _compared(self, data: Images, *, held_back: bool) -> Agreement:
        state, size = self.state, self.state.plan.eval.batch_size
        how = {"held_back": held_back, "retrained": self._task.ratio is not None}
        return Comparison(state.original, data, state.context, size, **how)(state.models[OWN])

    def run(self, job: Job) -> None:
        state, plan, held_back = self.state, self.state.plan, None
        if plan.eval.holdout:
            images = drawn_set(
                state.original,
                plan.eval.holdout,
                state.context,
                "held-back",
                targets=state.guidance.targets,
                micro_batch=getattr(plan.task, "micro_batch", None),
                progress=job.progress,
            )
            held_back = self._compared(images, held_back=True)
        data = state.baselines.eval_images
        given = None if data is None else self._compared(data, held_back=False)
        real = given if self._is_real else None
        after, before = self._metric(state.models[OWN]), self._original_metric
        metric = None if after is None or before is None else (after, before)
        evidence = Evidence(
            held_back,
            real,
            metric if real else None,
            self._trusts_labels,
            self._is_new_student,
            layer_bits=state.summary.get("layer_bits"),
        )
        verdict = decide(
            evidence,
            state.original.kind,
            tolerance=5.0 if plan.training else 3.0,  # a smaller network may give up more
            min_fidelity=self._task.min_fidelity,
        )
        estimate = held_back.fidelity if held_back and not self._is_new_student else None
        best = real or held_back
        figures = {
            "verdict": verdict.answer,
            "verdict_reason": verdict.reason,
            "fidelity": estimate and estimate.value,
            "fidelity_interval": estimate and [estimate.low, estimate.high],
            "real_fidelity": real and real.fidelity.value,
            "real_fidelity_interval": real and [real.fidelity.low, real.fidelity.high],
            "channel_error": best and min(best.error.value, 1e9),  # JSON has no infinity
            "accuracy": real and real.accuracy,
            f"{state.original_name}_accuracy": real and real.reference_accuracy,
            "metric": after,
            f"{state.original_name}_metric": before,
            "eval_images": real.images if real else 0,
        }
        models = {name or "synthetic": model for name, model in state.models.items()}
        controls, line = state.baselines.compare(models, state.original, state.context, plan.eval)
        state.summary = figures | state.summary | controls
        state.lines |= line
        for key in ("accuracy", "fidelity"):
            state.last_row |= {} if figures[key] is None else {key: state.summary[key]}
        rows = [("your metric", f"{before:.4g}", f"{after:.4g}")] if metric else []
        rows += self._rows(given) if given else []
        rows += [("fidelity, estimated without data", "100", estimate.text())] if estimate else []
        shown = real if real and plan.share_real_images else held_back
        state.verdict = VerdictSection(
            rows,
            self._advice(verdict, real),
            state.original.kind.measure,
            changes(shown.worst, state.original.output_names) if shown else [],
            "real" if shown is real else "held-back synthetic",
        )

    def _rows(self, given: Agreement) -> list[tuple[str, str, str]]:
        """The rows on ``eval.data`` of the before-and-after table."""
        where = f"{given.images:,} {'real' if self._is_real else 'synthetic'} images"
        rows = [(f"fidelity on {where}", "100", given.fidelity.text())]
        if given.accuracy is not None:
            before, after = f"{given.reference_accuracy:.2f}%", f"{given.accuracy:.2f}%"
            rows.insert(0, (f"accuracy on {where}", before, after))
        return rows

    def _advice(self, verdict: Verdict, real: Agreement | None) -> str:
        """What to do about a result that did not pass."""
        if verdict.answer == "unverified":
            is_close = real is not None and real.images >= self.state.original.kind.fewest_images
            return self._wish(real.images if real and is_close else 0)
        check = f" Real images in {setting('eval_data')} would overrule this estimate."
        return f"Try {', or '.join(self.state.remedies)}.{check if real is None else ''}"
