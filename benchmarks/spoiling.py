"""Compressed copies of a model for ``compare_verdicts.py``: spoiled, or made by a job or a peer."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from compare_quantizers import by_nncf, by_onnx_runtime, lacks_vnni
from torch import Tensor, nn

import deepinv
from deepinv.distributed.launch import World
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.progress import Silent
from deepinv.execution.rng import RngKey
from deepinv.images.drawing import drawn_images
from deepinv.images.tone import Tone
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.models.input_range.memory import Memory
from deepinv.models.onnx.graphs import ModelGraph, RuntimeModel
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.image_sets import drawn_settings, held_out_settings, synthesise

PEERS: dict[str, Callable[..., bytes]] = {
    "onnxruntime": partial(by_onnx_runtime, reduce_range=lacks_vnni()),
    "nncf": by_nncf,
}


def rounded(bits: float, weight: Tensor) -> Tensor:
    rows = weight.flatten(1)
    step = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return ((rows / step).round() * step).view_as(weight)


def thinned(percent: float, weight: Tensor) -> Tensor:
    sizes = weight.flatten(1).abs()
    return weight * (sizes >= sizes.quantile(percent / 100, 1, keepdim=True)).view_as(weight)


def with_weights(change: Callable[[Tensor], Tensor], model: ImageModel) -> ModelBase:
    """``change`` is applied to each convolution and linear layer."""
    if not isinstance(model.network, OnnxNetwork):
        twin = copy.deepcopy(model)
        for layer in twin.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.weight.data = change(layer.weight.data.contiguous())
        return twin
    source = ModelGraph(model, torch.rand(2, *model.input_size))
    graph = copy.deepcopy(source.graph)
    names = {one.input[1] for one in graph.graph.node if one.op_type in ("Conv", "Gemm")}
    for one in (one for one in graph.graph.initializer if one.name in names):
        weight = change(torch.tensor(onnx.numpy_helper.to_array(one)))
        one.CopyFrom(onnx.numpy_helper.from_array(weight.numpy(), one.name))
    return RuntimeModel(graph.SerializeToString(), source)


def clipped(percent: float, model: ImageModel) -> ImageModel:
    """Each layer's input is held to a share of its range on unrefined drawn images."""
    twin, ranges = copy.deepcopy(model), dict[nn.Module, float]()

    def clip(layer: nn.Module, args: tuple[Tensor]) -> Tensor:
        reach = ranges.setdefault(layer, float(args[0].abs().max()))
        return args[0].clamp(-reach * share, reach * share)

    for layer in [one for one in twin.modules() if isinstance(one, nn.Conv2d | nn.Linear)][1:]:
        layer.register_forward_pre_hook(clip)
    share = 1.0
    twin(drawn_images(model.input_size, RngKey(100), slice(0, 16)))
    share = percent / 100
    return twin


class Saved(ModelBase):
    """A job's ONNX file, which takes RGB images in [0, 1]."""

    def __init__(self, file: bytes, model: ImageModel) -> None:
        super().__init__(model.outputs)
        self.runtime = OnnxModule(file)

    def run(self, images: Tensor) -> Any:
        return self.runtime(images)


@torch.enable_grad()
def refined_drawings(model: ImageModel, count: int, stream: str, *, seed: int) -> Tensor:
    """As bytes. They are the images that a job with that ``seed`` makes in that ``stream``."""
    cpu, guidance = torch.device("cpu"), Guidance(model)
    context = Context(World.of(None, False, cpu), Precision("fp32", cpu), RngKey(seed))
    settings = drawn_settings(count, 16)
    if stream == "held-out":
        settings = held_out_settings(settings, guidance, Tone.of(model, Memory.of(model, context)))
    return synthesise(stream, settings, guidance, context, Silent())


def job_result(name: str, amount: float, model: ImageModel, folder: Path) -> ModelBase:
    """``amount`` is the bits, the percentage pruned, or a student's steps."""
    if not folder.exists():
        settings: dict[str, Any] = {"eval_holdout": 0, "progress": False}
        if name == "default":
            result = deepinv.quantize(model, **settings)
        elif name == "auto":
            result = deepinv.prune(model, ratio="auto", **settings)
        elif name == "student":
            twin = copy.deepcopy(model)
            for layer in twin.modules():
                getattr(layer, "reset_parameters", lambda: None)()
            twin.requires_grad_()
            result = deepinv.distill(model, twin, steps=int(amount), jvp_kind="none", **settings)
        else:  # on drawn images, which take less time than a job's own
            images = refined_drawings(model, 64, "own", seed=101) / 255
            own: dict[str, Any] = {"quantize": {"weight_bits": int(amount)}}
            own["prune"] = {"ratio": amount / 100, "steps": 30, "lr": 1e-4, "jvp_kind": "none"}
            result = getattr(deepinv, name)(model, images=images, **own[name], **settings)
        result.save(folder)
    return in_runtime(next(folder.glob("*.onnx")).read_bytes(), model)


def peer_result(name: str, model: ImageModel, real_images: Tensor, path: Path) -> ModelBase:
    """The file of ONNX Runtime's or NNCF's quantizer, which calibrates on 32 real images."""
    if not path.exists():
        os.environ["NNCF_CI"] = "1"  # no telemetry
        images = real_images[:: len(real_images) // 32].contiguous()
        source, quantize = ModelGraph(model, images[:2]), PEERS[name]
        path.write_bytes(quantize(source.graph, source.feed(images).contiguous()))
    return in_runtime(path.read_bytes(), model)


def in_runtime(file: bytes, model: ImageModel) -> ModelBase:
    if isinstance(model.network, OnnxNetwork):
        return RuntimeModel(file, ModelGraph(model, torch.rand(2, *model.input_size)))
    return Saved(file, model)


def variant(name: str, model: ImageModel, real_images: Tensor | None, cache: Path) -> ModelBase:
    """By a name such as ``round-6``, ``thin-20``, ``clip-50``, ``nncf-8`` or ``prune-30``."""
    how, amount = name.split("-")
    if change := {"round": rounded, "thin": thinned}.get(how):
        return with_weights(partial(change, float(amount)), model)
    if how == "clip":
        return clipped(float(amount), model)
    if how in PEERS:
        assert real_images is not None
        return peer_result(how, model, real_images, cache / f"{name}.onnx")
    return job_result(how, float(amount), model, cache / name)
