"""Build a network by name: from timm, torchvision, Hugging Face, or the user's own factory."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from deepinv.errors import UserError
from deepinv.imports import import_optional, resolve
from deepinv.models import fashion
from deepinv.models.sources.metadata import NetworkInfo, huggingface_info, is_detector, timm_info
from deepinv.models.sources.preprocessing import measure_transform
from deepinv.models.weights.loading import load_weights
from deepinv.modules.copies import unwrap

_AUTOMATIC_HEADS = "ImageClassification", "ObjectDetection", "SemanticSegmentation"
# These say where a Hugging Face model's config, weights and processor all are.
_HUB_OPTIONS = ["revision", "subfolder", "cache_dir", "token", "proxies"]
_HUB_OPTIONS += ["local_files_only", "force_download"]


@dataclass(frozen=True)
class Request:
    """A network to build. ``classes`` and ``channels``, where given, size its two ends."""

    name: str
    pretrained: bool
    options: Mapping[str, Any]
    classes: int | None = None
    channels: int | None = None
    inputs: Mapping[str, Any] | None = None  # values for an ONNX file's other inputs

    def keywords(self, **ends: int | None) -> dict[str, Any]:
        return {**{key: size for key, size in ends.items() if size is not None}, **self.options}


def _fashion(request: Request) -> NetworkInfo:
    if request.name not in fashion.NETWORKS:
        raise UserError(f"the bundled architectures are {' and '.join(fashion.NETWORKS)}")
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
    return timm_info(network)


def _torchvision(request: Request) -> NetworkInfo:
    """``name`` is an architecture, or one with its weights, as in ``resnet50.IMAGENET1K_V1``."""
    models = import_optional("torchvision").models
    name, _, tag = request.name.partition(".")
    weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    chosen = weights if request.pretrained else None
    options = request.keywords(num_classes=request.classes)
    if "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options.setdefault("weights_backbone", None)  # or random weights would start a download
    network = models.get_model(name, weights=chosen, **options)
    if is_detector(network):
        return NetworkInfo(network)  # it describes itself once it has its weights
    steps, is_segmenter = weights.transforms(), ".segmentation." in type(network).__module__
    return NetworkInfo(
        network,
        classes=weights.meta.get("categories"),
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
    place |= {key: str(one) for key, one in place.items() if type(one) is int}  # as YAML reads 7
    config, for_weights = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=False, return_unused_kwargs=True, **place, **options
    )
    kind = _huggingface_class(transformers, config, needs_head=bool(request.classes))
    if not request.pretrained:
        return huggingface_info(getattr(kind, "from_config", kind)(config), name, **place)
    network, report = kind.from_pretrained(
        name, config=config, output_loading_info=True, **place, **for_weights
    )
    if missing := [key for key in report["missing_keys"] if "num_batches_tracked" not in key]:
        raise UserError(
            f"the checkpoint is not a whole {type(network).__name__}: it "
            f"lacks {sorted(missing)[:8]}"
        )
    return huggingface_info(network, name, **place)


def _onnx(request: Request) -> NetworkInfo:
    from deepinv.models.onnx.network import OnnxNetwork  # it loads ONNX Runtime

    network = OnnxNetwork(Path(request.name), request.inputs)
    info = NetworkInfo(network, network.input_size)
    if letters := network.metadata.get("character"):  # PaddleOCR adds a blank and a space
        info = info._replace(
            output="sequence", classes=["", *letters.rstrip("\n").split("\n"), " "]
        )
    is_raw = network.runtime.feed.dtype.kind in "iu" and network.runtime.feed.dtype != "int8"
    return info._replace(mean=[0], std=[1], scale=255) if is_raw else info


def _custom(request: Request) -> NetworkInfo:
    network = resolve(request.name)(**request.options)
    if not isinstance(network, nn.Module):
        raise UserError(f"it returned a {type(network).__name__}, not a torch.nn.Module")
    return NetworkInfo(unwrap(network))


SOURCES: dict[str, Callable[[Request], NetworkInfo]] = {
    "fashion": _fashion,
    "timm": _timm,
    "torchvision": _torchvision,
    "huggingface": _huggingface,
    "custom": _custom,
    "onnx": _onnx,
}
