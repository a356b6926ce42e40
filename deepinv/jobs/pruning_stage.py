"""The pruning and recovery that come before a quantization, on the same images."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from deepinv.callbacks.base import Job, StepMetrics
from deepinv.compression.distillation.budget import planned
from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.image_providers import ImageProvider
from deepinv.compression.pruning.pruner import Pruner
from deepinv.defaults import job_defaults
from deepinv.errors import UserError, setting
from deepinv.evaluation.cost import count_macs
from deepinv.execution.context import Context
from deepinv.images.noise import example_images
from deepinv.jobs.student_job import with_stock_layers
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.weights.loading import save_weights
from deepinv.modules.copies import faithful_copy
from deepinv.options import DistillRequest, JobOptions, QuantizeOptions, checked_ratio
from deepinv.reporting.output import Writer


def _as_given(values: Mapping[str, Tensor | float], evaluates: bool) -> StepMetrics:
    return StepMetrics(values)


class PruningStage:
    """Prunes ``model`` as ``deepinv.prune`` does. Every rank must make the same calls."""

    def __init__(
        self,
        model: ImageModel,
        ratio: float,
        task: QuantizeOptions,
        options: JobOptions,
        context: Context,
    ) -> None:
        if isinstance(model.network, OnnxNetwork):
            raise UserError(f"{setting('ratio')}={ratio}: an ONNX file cannot be pruned")
        if task.recovery is None:
            raise UserError(f"{setting('ratio')}={ratio} needs {setting('recovery')}")
        usual = job_defaults("distill", "pruned")["task"]
        own = {key: usual[key] for key in DistillRequest.model_fields}
        own |= {"flip": task.flip, **task.recovery.model_dump()}
        recovery = planned(DistillRequest(**own), model, checked_ratio(ratio))
        recovery = recovery.model_copy(update={"shift": min(recovery.shift, task.shift)})
        self._model, self._example = model, example_images(model, context)
        self.steps = recovery.steps
        pruner = Pruner(model, checked_ratio(ratio), self._example, context.world)
        self._distiller = Distiller(model, pruner, recovery, options.jvp, context)

    def run(self, provider: ImageProvider, job: Job, control: str = "") -> ImageModel:
        """The recovered model. Its steps follow the ``provider``'s, unless it is a ``control``."""
        student = faithful_copy(self._model).requires_grad_()
        metrics = None if control else _as_given
        self._distiller.fit(student, provider, job, metrics, control, provider.steps)
        return with_stock_layers(student, self._model).requires_grad_(False)

    def figures(self, pruned: ImageModel) -> dict[str, Any]:
        """The entries of ``summary.json``."""
        return {
            "macs": count_macs(pruned, self._example),
            "float_macs": count_macs(self._model, self._example),
            "parameters": sum(weight.numel() for weight in pruned.parameters()),
            "float_parameters": sum(weight.numel() for weight in self._model.parameters()),
        }

    def writers(self, pruned: ImageModel) -> dict[str, Writer]:
        return {"student.safetensors": partial(save_weights, pruned.network)}
