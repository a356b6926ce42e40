"""What timm and Hugging Face know of a network's inputs and classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from deepinv.core.imports import import_optional


class NetworkInfo(NamedTuple):
    """A network, with as much metadata as its source has."""

    network: nn.Module
    input_size: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] | None = None
    crop: float | None = None


def wordnet_ids(classes: int) -> Sequence[str]:
    """The ids of the ImageNet variant with that many classes, in its usual order."""
    if classes < 1000:
        return []
    data = import_optional("timm").data
    subset = data.infer_imagenet_subset({"num_classes": classes})
    return data.ImageNetInfo(subset).label_names() if subset else []


def timm_info(network: Any) -> NetworkInfo:
    timm = import_optional("timm")
    data, names = timm.data.resolve_model_data_config(network), None
    if subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        names = [info.index_to_description(i).split(",")[0] for i in range(info.num_classes())]
    names = network.pretrained_cfg.get("label_names") or names
    return NetworkInfo(
        network, data["input_size"], data["mean"], data["std"], names, data["crop_pct"]
    )


def huggingface_info(network: Any, name: str) -> NetworkInfo:
    """From its config, and the image processor in the repository or folder ``name``."""
    transformers, config = import_optional("transformers"), network.config
    names = [config.id2label[index].split(",")[0] for index in range(config.num_labels)]
    try:
        steps = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0] if name else {}
    except OSError:
        steps = {}
    size = (steps.get("do_center_crop", True) and steps.get("crop_size")) or steps.get("size")
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    sides = (size, size) if isinstance(size, int) else size
    input_size = sides and (getattr(config, "num_channels", 3), *sides)
    mean, std = steps.get("image_mean"), steps.get("image_std")
    if not steps.get("do_normalize", True):
        mean, std = [0.0], [1.0]
    return NetworkInfo(network, input_size, mean, std, names, steps.get("crop_pct"))


def network_info(network: nn.Module) -> NetworkInfo:
    """The metadata that a network in memory carries, if any."""
    if getattr(network, "pretrained_cfg", None):
        return timm_info(network)
    if any(base.__module__.startswith("transformers.") for base in type(network).__mro__):
        return huggingface_info(network, getattr(network, "name_or_path", ""))
    return NetworkInfo(network)
