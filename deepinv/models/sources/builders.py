"""Build a network by name: from timm, torchvision, Hugging Face, or the user's own factory."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deepinv.errors import UserError, setting
from deepinv.imports import import_optional, resolve
from deepinv.models import fashion
from deepinv.models.sources.metadata import NetworkInfo, huggingface_info, is_detector, timm_info
from deepinv.models.sources.preprocessing import measure_transform
from deepinv.models.weights.loading import load_weights
from deepinv.modules.copies import refuse_exported, unwrap

_AUTOMATIC_HEADS = "ImageClassification", "ObjectDetection", "SemanticSegmentation"
# These say where a Hugging Face model's config, weights and processor all are.
_HUB_OPTIONS = (
    "revision",
    "subfolder",
    "cache_dir",
    "token",
    "proxies",
    "local_files_only",
    "force_download",
)
# torchvision rescales the input of these only if it loads its own weights into them.
_RESCALING_NETWORKS = ("googlenet", "inception_v3")


@dataclass(frozen=True)
class Request:
    """A network to build. ``classes`` and ``channels``, where given, size its two ends."""

    name: str
    pretrained: bool
    options: Mapping[str, Any]
    classes: int | None = None
    channels: int | None = None
    inputs: Mapping[str, Any] | None = None  # values for an ONNX file's other inputs
    has_checkpoint: bool = False  # whether the user's weights will be loaded into it
    may_have_new_layers: bool = False  # whether pretrained weights may leave a part of it random

    def keywords(self, **ends: int | None) -> dict[str, Any]:
        return {**{key: size for key, size in ends.items() if size is not None}, **self.options}


def _refuse_new_layers(request: Request, network: nn.Module, keys: Collection[str]) -> None:
    """``keys`` are those of the tensors for which the pretrained weights had no values."""
    if keys and not request.may_have_new_layers:
        raise UserError(
            f"the pretrained weights are not a whole {type(network).__name__} of this form, so "
            f"{', '.join(sorted(keys)[:8])} would be random. Give trained weights as "
            f"{setting('weights')}, or leave out what changes the form from {setting('options')}"
        )


def _fashion(request: Request) -> NetworkInfo:
    if request.name not in fashion.NETWORKS:
        raise UserError(f"the bundled architectures are {', '.join(fashion.NETWORKS)}")
    model = fashion.build(request.name, **request.options)
    if request.pretrained:
        if request.name != "teacher":
            raise UserError("pretrained=true, but only the teacher has bundled weights")
        load_weights(model.network, fashion.TEACHER_WEIGHTS)
    return NetworkInfo(model.network, model.input_size, fashion.MEAN, fashion.STD, model.classes)


def _timm(request: Request) -> NetworkInfo:
    timm = import_optional("timm")
    options = request.keywords(num_classes=request.classes, in_chans=request.channels)
    network = timm.create_model(request.name, pretrained=request.pretrained, **options)
    if request.pretrained and options and not request.may_have_new_layers:
        with torch.random.fork_rng([]):
            again = timm.create_model(request.name, pretrained=True, **options)
        _refuse_new_layers(request, network, _new_tensors(network, again))
    return timm_info(network)


def _new_tensors(network: Any, again: nn.Module) -> list[str]:
    """The tensors that timm did not load, which it does not report.

    They differ when the network is built ``again``, unless they are a head that starts at zero.
    """
    heads = network.pretrained_cfg.get("classifier") or ()
    heads = [heads] if isinstance(heads, str) else heads
    head_weights, second_state = {f"{head}.weight" for head in heads}, again.state_dict()
    return [
        key
        for key, tensor in network.state_dict().items()
        if not torch.allclose(tensor, second_state[key], rtol=0, atol=0, equal_nan=True)
        or (key in head_weights and not tensor.any())
    ]


def _check_rescaling(request: Request, name: str) -> None:
    is_rescaling = name.lower().removeprefix("quantized_") in _RESCALING_NETWORKS
    if is_rescaling and request.has_checkpoint and "transform_input" not in request.options:
        option = f"+{setting('options')}"
        raise UserError(
            "a checkpoint does not say whether the network rescaled its input. Give "
            f"{option}.transform_input=true if its training began from torchvision's weights, or "
            "false if it began from random ones. If the checkpoint has no auxiliary heads, also "
            f"give {option}.aux_logits=false"
        )


def _with_new_head(models: Any, name: str, weights: Any, options: dict[str, Any]) -> nn.Module:
    """A torchvision network with those of the ``weights`` that fit its number of classes."""
    other_options = {key: value for key, value in options.items() if key != "num_classes"}
    whole = models.get_model(name, weights=weights, **other_options)
    network = models.get_model(name, **options)
    if hasattr(whole, "transform_input"):
        network.transform_input = whole.transform_input
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    fitting = {key: x for key, x in whole.state_dict().items() if x.shape == shapes.get(key)}
    network.load_state_dict(fitting, strict=False)
    return network


def _torchvision(request: Request) -> NetworkInfo:
    """``name`` is an architecture, or one with its weights, as in ``resnet50.IMAGENET1K_V1``."""
    models = import_optional("torchvision").models
    name, _, tag = request.name.partition(".")
    weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    _check_rescaling(request, name)
    options = request.keywords(num_classes=request.classes)
    if "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options.setdefault("weights_backbone", None)  # or random weights would start a download
    classes = weights.meta.get("categories", ())
    if not request.pretrained:
        network = models.get_model(name, **options)
    elif not classes or options.get("num_classes") in (None, len(classes)):
        network = models.get_model(name, weights=weights, **options)
    elif request.may_have_new_layers:
        network = _with_new_head(models, name, weights, options)
    else:
        raise UserError(
            f"torchvision's weights have {len(classes)} classes, so a head for "
            f"{setting('options')}.num_classes={options['num_classes']} would be random. Give "
            f"trained weights as {setting('weights')}"
        )
    if is_detector(network):
        return NetworkInfo(network)  # it describes itself once it has its weights
    steps, is_segmenter = weights.transforms(), ".segmentation." in type(network).__module__
    return NetworkInfo(
        network,
        classes=classes or None,
        output="segmentation" if is_segmenter else "auto",
        **measure_transform(steps, 3, vars(steps)),
    )


def _huggingface_class(transformers: Any, config: Any, needs_head: bool) -> Any:
    """The class with the head that ``config`` names. One for pretraining alone is left off."""
    saved = (config.architectures or ["ForImageClassification"])[0]
    if head := re.search(f"For({'|'.join(_AUTOMATIC_HEADS)})", saved):
        return getattr(transformers, f"AutoModel{head[0]}")
    if needs_head:
        return transformers.AutoModelForImageClassification
    has_head = re.search("For(?!PreTraining|Masked)[A-Z]", saved)
    return getattr(transformers, saved if has_head else "AutoModel")


def _huggingface(request: Request) -> NetworkInfo:
    transformers, name = import_optional("transformers"), request.name
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    options = request.keywords(num_labels=request.classes, num_channels=request.channels)
    place = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    # YAML reads a revision or a subfolder that is called 7 as a number.
    place = {key: str(value) if type(value) is int else value for key, value in place.items()}
    config, for_weights = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=False, return_unused_kwargs=True, **place, **options
    )
    kind = _huggingface_class(transformers, config, needs_head=bool(request.classes))
    if not request.pretrained:
        return huggingface_info(getattr(kind, "from_config", kind)(config), name, **place)
    for_weights["ignore_mismatched_sizes"] = True  # they are reported, and judged below
    network, report = kind.from_pretrained(
        name, config=config, output_loading_info=True, **place, **for_weights
    )
    missing = [key for key in report["missing_keys"] if "num_batches_tracked" not in key]
    # Some versions of transformers give each key together with its two shapes.
    resized = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    _refuse_new_layers(request, network, [*missing, *resized])
    return huggingface_info(network, name, **place)


def _onnx(request: Request) -> NetworkInfo:
    from deepinv.models.onnx.network import OnnxNetwork  # it loads ONNX Runtime

    network = OnnxNetwork(Path(request.name), request.inputs)
    info = NetworkInfo(network, network.input_size, output=network.likely_kind)
    if letters := network.metadata.get("character"):  # as PaddleOCR's recognisers have
        info = info._replace(output="sequence", classes=letters.rstrip("\n").split("\n"))
    is_raw = network.runtime.feed.dtype.kind in "iu" and network.runtime.feed.dtype != "int8"
    return info._replace(mean=[0], std=[1], scale=255) if is_raw else info


def _custom(request: Request) -> NetworkInfo:
    network = resolve(request.name)(**request.options)
    if not isinstance(network, nn.Module):
        raise UserError(f"it returned a {type(network).__name__}, not a torch.nn.Module")
    refuse_exported(network)
    return NetworkInfo(unwrap(network))


SOURCES: dict[str, Callable[[Request], NetworkInfo]] = {
    "fashion": _fashion,
    "timm": _timm,
    "torchvision": _torchvision,
    "huggingface": _huggingface,
    "custom": _custom,
    "onnx": _onnx,
}
