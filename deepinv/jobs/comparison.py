"""Set a compressed model beside its original, and give the verdict."""

import math
from typing import Any

import torch
from torch import nn

from deepinv.compression.holdout import Holdout
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import UserError, error_context, setting
from deepinv.evaluation.fidelity import estimate_fidelity, measure_agreement
from deepinv.evaluation.verdict import Evidence, Verdict, decide
from deepinv.execution.context import Context
from deepinv.images.datasets import Images, batches
from deepinv.imports import resolve
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen
from deepinv.options import DistillOptions, EvalOptions, QuantizeOptions

_CPU_PIXELS = 2**19  # in a batch. On a CPU, more only take memory


class Comparison:
    """The scoring of compressed models against ``reference``.

    Every rank must make one, and make each call. The user's own metric is run on ``reference`` at
    once, so that a fault shows before the work.
    """

    def __init__(
        self,
        reference: ImageModel,
        real: Images | None,
        task: DistillOptions | QuantizeOptions,
        options: EvalOptions,
        context: Context,
        *,
        is_smaller: bool,
    ) -> None:
        self._is_smaller = is_smaller
        self._reference, self._real, self._task = reference, real, task
        self._options, self._context = options, context
        if options.metric is not None and options.data is None:
            raise UserError(f"{setting('eval_metric')} needs the images in {setting('eval_data')}")
        self._reference_metric = self.metric(reference)

    def metric(self, model: Any) -> float | None:
        """The user's own score of ``model``, which rank 0 computes."""
        metric, world, score = self._options.metric, self._context.world, None
        if metric is None:
            return None
        with (
            world.sync_errors(),
            error_context(setting("eval_metric")),
            torch.no_grad(),
            frozen(model),
        ):
            if world.is_main:
                function = resolve(metric) if isinstance(metric, str) else metric
                score = float(function(model.for_user(), self._options.data))
        return broadcast_object(score, world.host_group)

    def evidence(self, model: nn.Module, holdout: Holdout) -> Evidence:
        reference, context, size = self._reference, self._context, self._options.batch_size
        if context.world.device.type == "cpu":
            size = max(1, min(size, _CPU_PIXELS // math.prod(reference.input_size[1:])))
        fidelity = real = None
        if holdout.pixels is not None:
            fidelity = estimate_fidelity(
                model, reference, holdout.pixels, context, flip=self._task.flip, batch_size=size
            )
        if self._real is not None:
            real = measure_agreement(model, reference, batches(self._real, size, context), context)
        score, before = self.metric(model), self._reference_metric
        return Evidence(
            fidelity,
            holdout.doubt,
            real,
            None if score is None or before is None else (score, before),
        )

    def verdict(self, evidence: Evidence) -> Verdict:
        """A smaller network is expected to give up more than a quantized one."""
        return decide(
            evidence,
            tolerance=5.0 if self._is_smaller else 3.0,
            passing_fidelity=self._reference.kind.passing_fidelity,
            min_fidelity=self._task.min_fidelity,
        )

    def summary(self, evidence: Evidence, original: str) -> dict[str, Any]:
        """The entries of ``summary.json``. Those of the reference start with ``original``."""
        real, verdict = evidence.real, self.verdict(evidence)
        score, before = evidence.metric or (None, None)
        return {
            "verdict": "pass" if verdict.passed else "fail",
            "verdict_reason": verdict.reason,
            "fidelity": evidence.fidelity,
            "real_fidelity": real and real.fidelity,
            "accuracy": real and real.accuracy,
            f"{original}_accuracy": real and real.reference_accuracy,
            "metric": score,
            f"{original}_metric": before,
            "eval_images": 0 if self._real is None else len(self._real.labels),
        }

    def table(self, evidence: Evidence) -> list[tuple[str, str, str]]:
        """The rows on quality of the before-and-after table."""
        rows, real = [], evidence.real
        if evidence.metric is not None:
            rows.append(("your metric", *(f"{one:.4g}" for one in evidence.metric[::-1])))
        if real is not None and self._real is not None:
            where = f"{len(self._real.labels):,} real images"
            if real.accuracy is not None:
                rows.append(
                    (
                        f"accuracy on {where}",
                        f"{real.reference_accuracy:.2f}%",
                        f"{real.accuracy:.2f}%",
                    )
                )
            rows.append((f"fidelity on {where}", "100", f"{real.fidelity:.1f}"))
        if evidence.fidelity is not None:
            note = " (unreliable)" if evidence.doubt else ""
            rows.append(
                ("fidelity, estimated without data", "100", f"{evidence.fidelity:.1f}{note}")
            )
        return rows  # type: ignore[return-value]


def advice(evidence: Evidence, remedies: str) -> str:
    """What to try after a failed verdict. ``remedies`` are those of the kind of job."""
    if evidence.real is None and evidence.doubt is not None:
        return (
            f"Give some real images, labelled or not, as {setting('eval_data')}. Or make better "
            f"synthetic ones, with more {setting('steps')} or a {setting('prior')}."
        )
    check = f" Real images in {setting('eval_data')} would overrule this estimate."
    return f"Try {remedies}.{check if evidence.real is None else ''}"
