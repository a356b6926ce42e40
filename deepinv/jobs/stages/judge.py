"""Set the compressed model beside its original, and give the verdict."""

import math
from typing import Any

import torch

from deepinv.compression.holdout import holdout_recipe, make_holdout
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import UserError, error_context, setting
from deepinv.evaluation.fidelity import estimate_fidelity, measure_agreement
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.events.job import Job
from deepinv.images.datasets import batches
from deepinv.imports import resolve
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.modules.copies import frozen
from deepinv.options import CompressionOptions, ViewOptions
from deepinv.reporting.report import VerdictSection

_CPU_PIXELS = 2**19  # in a batch. On a CPU, more only take memory


class Judge(Stage):
    """Scores ``state.models``. The user's metric runs on the original at once, to show a fault."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        if state.plan.eval.metric is not None and state.plan.eval.data is None:
            raise UserError(f"{setting('eval_metric')} needs the images in {setting('eval_data')}")
        self._original_metric = self._metric(state.original)

    def seconds(self) -> float:
        state, real = self.state, self.state.baselines.eval_images
        scored = 16 * state.plan.eval.holdout + (0 if real is None else len(real.labels))
        made = state.synthesis_seconds(holdout_recipe(), state.plan.eval.holdout, 32)
        return made + 2 * scored * state.forward_seconds()

    def _metric(self, model: Any) -> float | None:
        """The user's own score of ``model``, which rank 0 computes."""
        options, world, score = self.state.plan.eval, self.state.context.world, None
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
                score = float(function(model.for_user(), options.data))
        return broadcast_object(score, world.host_group)

    def _evidence(self, job: Job) -> Evidence:
        state, plan, context = self.state, self.state.plan, self.state.context
        model, original, size = state.models[OWN], state.original, plan.eval.batch_size
        if context.world.device.type == "cpu":
            size = max(1, min(size, _CPU_PIXELS // math.prod(original.input_size[1:])))
        holdout, fidelity, real = make_holdout(original, state.guidance, job), None, None
        if holdout.pixels is not None:
            flip = plan.task_as(ViewOptions).flip
            fidelity = estimate_fidelity(
                model, original, holdout.pixels, context, flip=flip, batch_size=size
            )
        if (images := state.baselines.eval_images) is not None:
            real = measure_agreement(model, original, batches(images, size, context), context)
        score, before = self._metric(model), self._original_metric
        metric = None if score is None or before is None else (score, before)
        return Evidence(fidelity, holdout.doubt, real, metric)

    def run(self, job: Job) -> None:
        state, plan, evidence = self.state, self.state.plan, self._evidence(job)
        verdict = decide(
            evidence,
            tolerance=5.0 if plan.training else 3.0,  # a smaller network may give up more
            passing_fidelity=state.original.kind.passing_fidelity,
            min_fidelity=plan.task_as(CompressionOptions).min_fidelity,
        )
        real, images = evidence.real, state.baselines.eval_images
        score, before = evidence.metric or (None, None)
        count = 0 if images is None else len(images.labels)
        figures = {
            "verdict": "pass" if verdict.passed else "fail",
            "verdict_reason": verdict.reason,
            "fidelity": evidence.fidelity,
            "real_fidelity": real and real.fidelity,
            "accuracy": real and real.accuracy,
            f"{state.original_name}_accuracy": real and real.reference_accuracy,
            "metric": score,
            f"{state.original_name}_metric": before,
            "eval_images": count,
        }
        models = {name or "synthetic": model for name, model in state.models.items()}
        controls, line = state.baselines.compare(models, state.original, state.context, plan.eval)
        state.summary = figures | state.summary | controls
        state.lines |= line
        for key in ("accuracy", "fidelity"):
            state.last_row |= {} if figures[key] is None else {key: state.summary[key]}
        state.verdict = VerdictSection(_table(evidence, count), _advice(evidence, state.remedies))


def _table(evidence: Evidence, count: int) -> list[tuple[str, str, str]]:
    """The rows on quality of the before-and-after table."""
    rows, real, where = [], evidence.real, f"{count:,} real images"
    if evidence.metric is not None:
        rows.append(("your metric", f"{evidence.metric[1]:.4g}", f"{evidence.metric[0]:.4g}"))
    if real is not None and real.accuracy is not None:
        before, after = f"{real.reference_accuracy:.2f}%", f"{real.accuracy:.2f}%"
        rows.append((f"accuracy on {where}", before, after))
    if real is not None:
        rows.append((f"fidelity on {where}", "100", f"{real.fidelity:.1f}"))
    if evidence.fidelity is not None:
        note = " (unreliable)" if evidence.doubt else ""
        rows.append(("fidelity, estimated without data", "100", f"{evidence.fidelity:.1f}{note}"))
    return rows


def _advice(evidence: Evidence, remedies: list[str]) -> str:
    """What to try after a failed verdict."""
    if evidence.real is None and evidence.doubt is not None:
        return (
            f"Give some real images, labelled or not, as {setting('eval_data')}. Or make better "
            f"synthetic ones, with more {setting('steps')} or a {setting('prior')}."
        )
    check = f" Real images in {setting('eval_data')} would overrule this estimate."
    return f"Try {', or '.join(remedies)}.{check if evidence.real is None else ''}"
