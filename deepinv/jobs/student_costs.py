"""What a student costs beside its teacher, and its ONNX file, on which its speed is measured."""

from typing import Any, NamedTuple

from torch import Tensor

from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World
from deepinv.errors import UserError, warn
from deepinv.evaluation.cost import count_macs, latencies
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen

_ROWS = {
    "parameters": ("parameters", "{:,}"),
    "macs": ("multiply-accumulates", "{:,}"),
    "latency_ms": ("latency in PyTorch", "{:.2f} ms"),
    "onnx_latency_ms": ("latency in ONNX Runtime", "{:.2f} ms"),
}


class Costs(NamedTuple):
    """The entries of ``summary.json``, and the student's ONNX file if it could be exported."""

    figures: dict[str, Any]
    onnx_file: bytes | None

    def table(self) -> list[tuple[str, str, str]]:
        pairs = {key: (self.figures[f"teacher_{key}"], self.figures[key]) for key in _ROWS}
        return [
            (title, *("n/a" if one is None else form.format(one) for one in pairs[key]))  # type: ignore[misc]
            for key, (title, form) in _ROWS.items()
        ]

    def slowdown(self) -> str | None:
        own, before = self.figures["onnx_latency_ms"], self.figures["teacher_onnx_latency_ms"]
        if own is None or before is None or own <= before:
            return None
        return (
            f"the student is slower than the original here, at {own:.2f} against {before:.2f} ms. "
            "Time it on the processor and runtime that you deploy on"
        )


def in_onnx_runtime(
    models: dict[str, ImageModel], example: Tensor
) -> tuple[dict[str, float], bytes | None]:
    """The latency of each model that can be exported, and the file of the ``student``."""
    from deepinv.models.onnx.graphs import ModelGraph, RuntimeModel  # it loads ONNX Runtime

    runnable = {}
    for role, model in models.items():
        try:
            source = ModelGraph(model, example)
            runnable[role] = RuntimeModel(source.graph.SerializeToString(), source)
        except UserError as error:  # the trained weights are worth saving without it
            warn(f"the {role} has no ONNX file, since {error}")
    times = latencies(list(runnable.values()), example[:1].cpu().float())
    file = runnable["student"].file if "student" in runnable else None
    return dict(zip(runnable, times, strict=True)), file


def measure_costs(student: ImageModel, teacher: ImageModel, example: Tensor, world: World) -> Costs:
    """Rank 0's, on every rank."""
    models, costs = {"student": student, "teacher": teacher}, None
    with world.sync_errors(), frozen(student):
        if world.is_main:
            exported, file = in_onnx_runtime(models, example)
            eager = dict(zip(models, latencies([student, teacher], example[:1]), strict=True))
            costs = Costs({}, file)
            for prefix, (role, model) in zip(("", "teacher_"), models.items(), strict=True):
                sizes = sum(one.numel() for one in model.parameters()), count_macs(model, example)
                values = zip(_ROWS, (*sizes, eager[role], exported.get(role)), strict=True)
                costs.figures.update({prefix + key: value for key, value in values})
    return broadcast_object(costs, world.host_group)
