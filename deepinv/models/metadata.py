"""What timm and Hugging Face know of a network's inputs and classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from deepinv.core.imports import import_optional
from deepinv.models.detector_heads import DetectorHeads


class NetworkInfo(NamedTuple):
    """A network, with as much metadata as its source has.

    ``output`` is the kind of output where the source settles it. ``likely_output`` is one that it
    suggests for a network whose output has the shape of a classifier's.
    """

    network: nn.Module
    input_size: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] | None = None
    crop: float | None = None
    resize: str = "crop"
    channel_order: str = "rgb"
    scale: int = 1
    output: str = "auto"
    likely_output: str | None = None
    name: str | None = None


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
    config = network.pretrained_cfg
    return NetworkInfo(
        network,
        data["input_size"],
        data["mean"],
        data["std"],
        classes=config.get("label_names") or names,
        crop=data["crop_pct"],
        likely_output="embedding" if getattr(network, "num_classes", None) == 0 else None,
        name=".".join(filter(None, (config.get("architecture"), config.get("tag")))),
    )


def _processed_size(steps: Mapping[str, Any]) -> tuple[int, int] | None:
    """The height and width that an image processor gives a square image."""
    size = (steps.get("do_center_crop", True) and steps.get("crop_size")) or steps.get("size")
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or (size.get("height") and (size["height"], size["width"]))
    return (size, size) if isinstance(size, int) else size


def huggingface_info(network: Any, name: str) -> NetworkInfo:
    """From its config, and the image processor in the repository or folder ``name``."""
    transformers, config = import_optional("transformers"), network.config
    names = [
        config.id2label.get(index, str(index)).split(",")[0] for index in range(config.num_labels)
    ]
    try:
        steps = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0] if name else {}
    except OSError:
        steps = {}
    sides, crop, size = _processed_size(steps), steps.get("crop_pct"), steps.get("size")
    shortest = size.get("shortest_edge") if isinstance(size, Mapping) else size
    if sides and isinstance(shortest, int) and shortest > min(sides):
        crop = min(sides) / shortest
    mean, std = steps.get("image_mean"), steps.get("image_std")
    is_bgr = bool(steps.get("do_flip_channel_order"))
    if not steps.get("do_normalize", True) or (is_bgr and mean is None):
        mean, std = [0.0], [1.0]
    problems = {"multi_label_classification": "multilabel", "regression": "raw"}
    return NetworkInfo(
        network,
        sides and (getattr(config, "num_channels", 3), *sides),  # type: ignore[arg-type]
        mean,
        std,
        names,
        crop,
        channel_order="bgr" if is_bgr else "rgb",
        output="segmentation" if "SemanticSegmentation" in type(network).__name__ else "auto",
        likely_output=problems.get(getattr(config, "problem_type", None) or ""),
        name=name or None,
    )


def detector_info(detector: Any) -> NetworkInfo:
    """A torchvision detector up to its dense head, fed as its own transform would feed it."""
    steps = detector.transform
    width, height = steps.fixed_size or (steps.min_size[-1],) * 2
    return NetworkInfo(
        DetectorHeads(detector),
        (3, height, width),
        steps.image_mean,
        steps.image_std,
        resize="stretch",
        output="raw",
        name=type(detector).__name__,
    )


def network_info(network: nn.Module) -> NetworkInfo:
    """The metadata that a network in memory carries, if any."""
    if getattr(network, "pretrained_cfg", None):
        return timm_info(network)
    if any(base.__module__.startswith("transformers.") for base in type(network).__mro__):
        return huggingface_info(network, getattr(network, "name_or_path", ""))
    if type(network).__module__.startswith("torchvision.models.detection"):
        return detector_info(network)
    return NetworkInfo(network)
