"""``task=quantize``: write a QDQ ONNX model that was calibrated on synthetic images."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.config import Config, Folder, Quantize
from deepinv.data.idx import LabelledImages
from deepinv.data.scoring import score
from deepinv.errors import blaming, warn
from deepinv.models.classifier import Classifier
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.costs import latencies
from deepinv.runtime.draws import Draws
from deepinv.synthesis.augment import Distortion
from deepinv.synthesis.schedule import Tick
from deepinv.tasks.controls import Controls
from deepinv.tasks.images import example_images
from deepinv.tasks.making import Inversion
from deepinv.tasks.models import build_model, inputs_of
from deepinv.tasks.supplies import StoredSupply, Supply, folder_supply, views_of

_RANGE_IMAGES = 256
_ALARMING = 0.25


class Quantizer:
    """Exports ``model`` at once, so that one which ONNX cannot hold is refused before the work."""

    def __init__(self, model: Classifier, task: Quantize, context: Context) -> None:
        from deepinv.quantization import graph  # ONNX Runtime loads only for this task

        self._model, self._task, self._context = model, task, context
        example = example_images(model, context)
        with blaming("the model cannot be exported to ONNX"):
            self.graph = graph.export_graph(model, example)

    def _view(self, images: Tensor, draws: Draws, shard: slice) -> Tensor:
        """Other crops of the same images give the deep layers' fits more to go on."""
        distortion = Distortion(0.0, self._task.flip, zoom=0.3, rotation=0, colour=0.2, noise=0)
        tick = Tick(0, 100, range(100), self._model.input_size[1:])
        return distortion(images, draws, shard, tick)

    def __call__(self, supply: Supply, folder: Path | None) -> tuple[nn.Module, dict[str, Any]]:
        """The model in ONNX Runtime, and its figures. Rank 0 gives the folder to write to."""
        from deepinv.quantization import graph, qdq

        context, draws = self._context, self._context.draws.at("ranges")
        views = views_of(supply, self._view, self._model, context)
        images = (supply.sample(draws, slice(i, i + 8)) for i in range(0, _RANGE_IMAGES, 8))
        result = qdq.quantize(self.graph, self._task.weight_bits, views, images, context.world)
        runner, error = graph.Runner(result.file), 0.0
        sample = supply.sample(draws, slice(0, 16))
        with context.world.together(), torch.no_grad(), blaming("model.onnx"):
            if folder is not None:
                error = qdq.write(result, folder / "model.onnx", sample, self._model(sample))
        original = self.graph.SerializeToString()
        ours, theirs = latencies([runner, graph.Runner(original)], sample[:1])
        return runner, {
            "weight_bits": self._task.weight_bits,
            "activation_bits": self._task.activation_bits,
            "layer_bits": result.bits,
            "float_operators": result.in_float,
            "logit_error": error,
            "bytes": len(result.file),
            "float_bytes": len(original),
            "latency_ms": ours,
            "float_latency_ms": theirs,
        }


def run(config: Config, context: Context) -> None:
    task, world = config.task, context.world
    assert isinstance(task, Quantize)
    with world.together():
        model = build_model("model", config.model, context).eval()
    controls = Controls.of(config, model, context)
    supply, making = controls.own, None
    if supply is None and isinstance(config.synthesis, Folder):
        with world.together():
            supply = folder_supply(config.synthesis, model, context)
    if supply is None:
        making = Inversion(config, model, context)
    with world.together():
        quantizer = Quantizer(model, task, context)
    last = 1 + (making.steps if making else 0)

    each = min(task.batch_size, task.images)
    inputs = inputs_of(config, model=model, student=making.student if making else None)
    with Reporter(config, context, last, each, inputs) as reporter:
        gaps = None
        if making is not None:
            supply, gaps = _synthesise(making, model, reporter, context)
        assert supply is not None
        reporter.say(f"fitting and rounding weights to {task.weight_bits} bits")
        quantized, figures = quantizer(supply, reporter.path if world.is_main else None)
        if (change := figures["logit_error"]) > _ALARMING:
            warn(f"quantization changes the logits by {change:.0%}. Check its accuracy")
        evaluate = partial(
            score, data=controls.held_out, context=context, batch_size=config.eval.batch_size
        )
        ours, theirs = evaluate(quantized), evaluate(model)
        reporter.advance(last)
        error = {"quantization/logit_error": figures["logit_error"]} if world.is_main else {}
        reporter.log(last, error | ours.figures(), None if making else supply.gallery())

        def rerun(name: str, images: Supply) -> nn.Module:
            reporter.say(f"control: the same quantization on {name} images")
            return quantizer(images, reporter.control_path(name) if world.is_main else None)[0]

        compared, control_line = controls.compare(quantized, rerun, config, context)
        results: dict[str, Any] = {"accuracy": ours.accuracy, "eval_images": ours.eval_images}
        results |= {"float_accuracy": theirs.accuracy, "parameters": theirs.parameters}
        label = "" if controls.own is None else f" (control: calibrated on {task.control} images)"
        cost = "{}, {:.2f} MB, {:.2f} ms".format
        widths = Counter(figures["layer_bits"].values())
        kinds = Counter(figures["float_operators"].values())
        lines = {
            "quantized": cost(ours.text, figures["bytes"] / 1e6, figures["latency_ms"]) + label,
            "float": cost(theirs.text, figures["float_bytes"] / 1e6, figures["float_latency_ms"]),
            "weights": ", ".join(
                f"{count} layer(s) at {bits} bits" for bits, count in widths.items()
            ),
            "logits": f"off by {figures['logit_error']:.1%} on the calibration images",
            "in float": ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "nothing",
        }
        results = {**results, **figures, "control": task.control, **compared}
        reporter.finish(results, lines | control_line, gaps)


def _synthesise(
    making: Inversion, model: Classifier, reporter: Reporter, context: Context
) -> tuple[Supply, dict[str, dict[str, float]]]:
    making.make(reporter, lambda _, pixels, __: making.kept.append(pixels.cpu()))
    images = torch.cat(making.kept)
    data = LabelledImages(images, torch.full([len(images)], -1))
    gaps = {"synthetic": making.ours.tally.gaps, "noise": making.noise.tally.gaps}
    return StoredSupply(data, model, context), gaps
