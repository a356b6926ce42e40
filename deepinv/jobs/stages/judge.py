"""Set the compressed model beside its original, and give the verdict."""

from typing import Any

import torch
from torch import nn

from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import UserError, error_context, setting, warn
from deepinv.evaluation.accuracy import beats_chance
from deepinv.evaluation.fidelity import Agreement, Comparison
from deepinv.evaluation.intervals import Interval
from deepinv.evaluation.verdict import FEWEST_HELD_OUT, NEW_STUDENT, Evidence, Verdict, decide
from deepinv.images.datasets import has_labels
from deepinv.images.loading import are_labels_guessed
from deepinv.images.provenance import has_synthetic
from deepinv.imports import resolve
from deepinv.jobs import timing
from deepinv.jobs.job import Job
from deepinv.jobs.judged_task import JudgedTask
from deepinv.jobs.recipe_plan import drawn_group_size
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.jobs.trial import drawn_comparison
from deepinv.models.outputs.channels import LARGEST_ERROR
from deepinv.models.outputs.raw import Raw
from deepinv.modules.copies import frozen
from deepinv.reporting.changes import changes
from deepinv.reporting.report import TableRow, VerdictSection
from deepinv.synthesis.image_sets import drawn_settings
from deepinv.synthesis.settings import SynthesisSettings

# The points of accuracy that a result may lose. A smaller network may give up more.
_TOLERANCE = 3.0
_TOLERANCE_OF_TRAINED = 5.0


def _interval_entries(key: str, interval: Interval | None) -> dict[str, Any]:
    if interval is None:
        return {key: None, f"{key}_interval": None}
    return {key: interval.value, f"{key}_interval": [interval.low, interval.high]}


class Judge(Stage):
    """Scores ``state.latest_model``.

    The labels and the user's metric are tried on the original at once, to show a fault early.
    """

    task_type = JudgedTask
    task: JudgedTask

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        if state.latest_model is None:
            first = self.task.stage_names()[0]
            raise UserError(f"{setting('stages')} needs {first} before judge")
        options, data, original = self.plan.eval, state.eval_images, setup.original
        if options.metric is not None and options.data is None:
            raise UserError(f"{setting('eval_metric')} needs the images in {setting('eval_data')}")
        self._is_new_student = self.task.is_new_student()
        self._has_real_images = data is not None and not has_synthetic(data)
        self._trusts_labels = (
            data is not None
            and self._has_real_images
            and has_labels(data)
            and not are_labels_guessed(data, original)
            and beats_chance(original, data, self.context, options.batch_size)
        )
        self._original_metric = self._metric(
            original.with_tail() if state.keeps_tail else original.for_user()
        )

    def _held_out_settings(self) -> SynthesisSettings:
        return drawn_settings(self.plan.eval.holdout, drawn_group_size(self.setup.probes))

    def seconds(self) -> float:
        holdout, data, context = self.plan.eval.holdout, self.state.eval_images, self.context
        compared = holdout + (0 if data is None else len(data.labels))
        forward = timing.forward_seconds(self.setup.original, context)
        seconds = 2 * compared * forward / context.group.size
        if holdout:
            guidance = self.setup.guidance.of_model_alone()
            seconds += timing.synthesis_seconds(self._held_out_settings(), guidance, context)
        return seconds

    def before_work(self, job: Job) -> None:
        if self._has_real_images:
            return
        if self.state.eval_images is not None:
            warn(
                f"{setting('eval_data')} holds synthetic images, so it does not decide the verdict"
            )
        if self._is_new_student:
            cause = NEW_STUDENT
        elif self.plan.eval.holdout < FEWEST_HELD_OUT:
            cause = f"{setting('eval_holdout')} is below {FEWEST_HELD_OUT}"
        else:
            return
        request = self._request_for_images()
        job.say(f"The result cannot pass, and will be unverified at best: {cause}. {request}")

    def _request_for_images(self, at_least: int = 0) -> str:
        """The sentence that asks the user for enough real images."""
        count = max(self.setup.original.kind.fewest_images, at_least)
        wanted = f"{count:,} or more real images, labelled or not"
        return f"To check it, give {wanted}, as {setting('eval_data')}."

    def _metric(self, model: nn.Module) -> float | None:
        """The user's own score of ``model``, which rank 0 computes."""
        options, world, value = self.plan.eval, self.context.world, None
        if options.metric is None:
            return None
        with (
            world.sync_errors(),
            error_context(setting("eval_metric")),
            torch.no_grad(),
            frozen(model),
        ):
            if world.is_main:
                metric = (
                    resolve(options.metric) if isinstance(options.metric, str) else options.metric
                )
                value = float(metric(model, options.data))
        return broadcast_object(value, world.host_group)

    def _on_held_out_images(self, job: Job) -> Agreement | None:
        if not self.plan.eval.holdout:
            return None
        settings, probes = self._held_out_settings(), self.setup.probes
        compare = drawn_comparison("held-out", settings, self.plan, probes, job)
        return compare(self.state.latest_model)

    def _on_eval_images(self) -> Agreement | None:
        data, batch_size = self.state.eval_images, self.plan.eval.batch_size
        if data is None:
            return None
        compare = Comparison(self.setup.original, data, self.context, batch_size)
        return compare(self.state.latest_model)

    def run(self, job: Job) -> StageResult:
        held_out = self._on_held_out_images(job)
        on_eval_data = self._on_eval_images()
        real = on_eval_data if self._has_real_images else None
        after = self._metric(self.state.latest_model.for_user()) if self.plan.eval.metric else None
        before = self._original_metric
        metrics = None if after is None or before is None else (after, before)
        evidence = Evidence(
            held_out=held_out,
            real=real,
            metric=metrics if real else None,
            trusts_labels=self._trusts_labels,
            is_new_student=self._is_new_student,
            layer_bits=self.state.layer_bits,
        )
        verdict = decide(
            evidence,
            self.setup.original.kind,
            tolerance=_TOLERANCE_OF_TRAINED if self.task.is_trained() else _TOLERANCE,
            min_fidelity=self.task.min_fidelity,
        )
        estimate = held_out.fidelity if held_out and not self._is_new_student else None
        best_evidence = real or held_out
        error = min(best_evidence.error.value, LARGEST_ERROR) if best_evidence else None
        original = self.task.original_name
        summary = {
            "verdict": verdict.answer,
            "verdict_reason": self._reason(verdict, has_metric=metrics is not None),
            "input_range": self.setup.original.input_range_text,
            **_interval_entries("fidelity", estimate),
            **_interval_entries("real_fidelity", real.fidelity if real else None),
            "channel_error": error,
            "accuracy": real.accuracy if real else None,
            f"{original}_accuracy": real.reference_accuracy if real else None,
            **_interval_entries("accuracy_loss", real.accuracy_loss if real else None),
            "metric": after,
            f"{original}_metric": before,
            "eval_images": real.images if real else 0,
        }

        rows: list[TableRow] = []
        if metrics:
            rows.append(("your metric", f"{before:.4g}", f"{after:.4g}"))
        if on_eval_data:
            rows += self._rows(on_eval_data)
        if estimate:
            rows.append(("fidelity, estimated without data", "100", estimate.text()))
        return StageResult(
            summary=summary,
            metrics={
                key: summary[key] for key in ("accuracy", "fidelity") if summary[key] is not None
            },
            verdict=self._section(rows, verdict, real, held_out),
        )

    def _reason(self, verdict: Verdict, *, has_metric: bool) -> str:
        """The verdict's own reason, and what it cannot know. Without the last full stop."""
        original = self.setup.original
        assumption = f"The verdict assumes that the model takes {original.input_range_text}"
        sentences = [verdict.reason, assumption]
        if isinstance(original.kind, Raw) and not has_metric:
            sentences.append(
                "For the loss in your own terms, such as a detector's AP, give a function as "
                + setting("eval_metric")
            )
        return ". ".join(sentences)

    def _rows(self, agreement: Agreement) -> list[TableRow]:
        """The rows on ``eval.data`` of the before-and-after table."""
        where = f"{agreement.images:,} {'real' if self._has_real_images else 'synthetic'} images"
        fidelity = f"fidelity on {where}", "100", agreement.fidelity.text()
        if agreement.accuracy is None:
            return [fidelity]
        before, after = f"{agreement.reference_accuracy:.2f}%", f"{agreement.accuracy:.2f}%"
        return [(f"accuracy on {where}", before, after), fidelity]

    def _section(
        self,
        rows: list[TableRow],
        verdict: Verdict,
        real: Agreement | None,
        held_out: Agreement | None,
    ) -> VerdictSection:
        original = self.setup.original
        shows_real = real is not None and self.plan.share_real_images
        shown = real if shows_real else held_out
        return VerdictSection(
            table=rows,
            advice=self._advice(verdict, real),
            measure=original.kind.measure,
            changes=changes(shown.worst, original.output_names) if shown else [],
            source="real" if shows_real else "held-out synthetic",
        )

    def _advice(self, verdict: Verdict, real: Agreement | None) -> str:
        """What to do about a result that did not pass."""
        if verdict.answer == "unverified":
            fewest = self.setup.original.kind.fewest_images
            if real and real.images >= fewest:  # four times as many halve the interval
                return self._request_for_images(at_least=4 * real.images)
            return self._request_for_images()
        advice = f"Try {', or '.join(self.task.remedies())}."
        if real is None:
            return f"{advice} Real images in {setting('eval_data')} would overrule this estimate."
        return advice
