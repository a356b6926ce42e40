"""Where networks come from, and what each source knows of their inputs and classes."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from deepinv.errors import JobError
from deepinv.models import fashion
from deepinv.models.weights import load_weights
from deepinv.runtime.imports import resolve
from deepinv.runtime.modules import unwrap


@dataclass(frozen=True)
class Request:
    """``classes`` and ``channels``, where given, size a named architecture's ends."""

    name: str
    pretrained: bool
    options: Mapping[str, Any]
    classes: int | None = None
    channels: int | None = None

    def keywords(self, **ends: int | None) -> dict[str, Any]:
        return {**{key: size for key, size in ends.items() if size is not None}, **self.options}


class Found(NamedTuple):
    """A network, with as much metadata as its source has."""

    network: nn.Module
    input_size: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] | None = None
    crop: float | None = None


def _optional(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise JobError(f"{error}. Install it with `pip install {package}`") from error


def wordnet_ids(classes: int) -> Sequence[str]:
    """The ids of the ImageNet variant with that many classes, in its usual order."""
    if classes < 1000:
        return []
    data = _optional("timm").data
    subset = data.infer_imagenet_subset({"num_classes": classes})
    return data.ImageNetInfo(subset).label_names() if subset else []


def _fashion(request: Request) -> Found:
    if request.name not in fashion.NETWORKS:
        raise JobError(f"the bundled architectures are {' and '.join(fashion.NETWORKS)}")
    model = fashion.build(request.name, **request.options)
    if request.pretrained:
        if request.name != "teacher":
            raise JobError("pretrained=true, but only the teacher has bundled weights")
        load_weights(model.network, fashion.TEACHER_WEIGHTS)
    return Found(model.network, model.input_size, fashion.MEAN, fashion.STD, model.classes)


def _timm(request: Request) -> Found:
    timm = _optional("timm")
    options = request.keywords(num_classes=request.classes, in_chans=request.channels)
    network = timm.create_model(request.name, pretrained=request.pretrained, **options)
    data, names = timm.data.resolve_model_data_config(network), None
    if subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        names = [info.index_to_description(i).split(",")[0] for i in range(info.num_classes())]
    names = network.pretrained_cfg.get("label_names") or names
    return Found(network, data["input_size"], data["mean"], data["std"], names, data["crop_pct"])


def _torchvision(request: Request) -> Found:
    """``name`` is an architecture, or one with its weights, as in ``resnet50.IMAGENET1K_V1``."""
    models = _optional("torchvision").models
    name, _, tag = request.name.partition(".")
    weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    chosen = weights if request.pretrained else None
    network = models.get_model(
        name, weights=chosen, **request.keywords(num_classes=request.classes)
    )
    steps = weights.transforms()
    size = (3, steps.crop_size[0], steps.crop_size[-1])
    crop = steps.crop_size[0] / steps.resize_size[0]
    return Found(network, size, steps.mean, steps.std, weights.meta["categories"], crop)


def _huggingface(request: Request) -> Found:
    transformers = _optional("transformers")
    kind = transformers.AutoModelForImageClassification
    options = request.keywords(num_labels=request.classes, num_channels=request.channels)
    config = transformers.AutoConfig.from_pretrained(
        request.name, trust_remote_code=False, **options
    )
    if request.pretrained:
        network, report = kind.from_pretrained(
            request.name, config=config, output_loading_info=True
        )
        missing = [key for key in report["missing_keys"] if "num_batches_tracked" not in key]
        if missing:
            raise JobError(
                f"the checkpoint is not a whole classifier: it lacks {sorted(missing)[:8]}"
            )
    else:
        network = kind.from_config(config)
    names = [config.id2label[index].split(",")[0] for index in range(config.num_labels)]
    try:
        steps = transformers.ImageProcessingMixin.get_image_processor_dict(request.name)[0]
    except OSError:
        return Found(network, classes=names)
    size = (steps.get("do_center_crop", True) and steps.get("crop_size")) or steps.get("size")
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    sides = (size, size) if isinstance(size, int) else size
    input_size = sides and (getattr(config, "num_channels", 3), *sides)
    mean, std = steps.get("image_mean"), steps.get("image_std")
    if not steps.get("do_normalize", True):
        mean, std = [0.0], [1.0]
    return Found(network, input_size, mean, std, names, steps.get("crop_pct"))


def _custom(request: Request) -> Found:
    network = resolve(request.name)(**request.options)
    if not isinstance(network, nn.Module):
        raise JobError(f"it returned a {type(network).__name__}, not a torch.nn.Module")
    return Found(unwrap(network))


SOURCES: dict[str, Callable[[Request], Found]] = {
    "fashion": _fashion,
    "timm": _timm,
    "torchvision": _torchvision,
    "huggingface": _huggingface,
    "custom": _custom,
}
