"""What timm, torchvision and Hugging Face know of a network's inputs and classes."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from deepinv.imports import import_optional
from deepinv.models.sources.detector_heads import DetectorHeads
from deepinv.models.sources.preprocessing import measure_transform


class NetworkInfo(NamedTuple):
    """A network, with as much metadata as its source has.

    ``output`` is the kind of output where the source settles it. ``doubt`` says why its own
    transform left ``mean`` or ``resize`` unknown.
    """

    network: nn.Module
    input_size: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] | None = None
    crop: float | None = None
    resize: str | None = "crop"
    channel_order: str = "rgb"
    scale: int = 1
    output: str = "auto"
    name: str | None = None
    doubt: str | None = None


def wordnet_ids(classes: int) -> Sequence[str]:
    """The ids of the ImageNet variant with that many classes, in its usual order."""
    if classes < 1000:
        return []
    data = import_optional("timm").data
    subset = data.infer_imagenet_subset({"num_classes": classes})
    return data.ImageNetInfo(subset).label_names() if subset else []


def _is_headless(network: Any) -> bool:
    """Whether a timm model's classifier is removed, as ``num_classes=0`` does."""
    paths = network.pretrained_cfg.get("classifier") or ""
    path = f"{paths if isinstance(paths, str) else paths[0]}."
    layers = network.named_modules()
    return any(
        isinstance(layer, nn.Identity) and path.startswith(f"{name}.") for name, layer in layers
    )


def timm_info(network: Any) -> NetworkInfo:
    timm = import_optional("timm")
    data, names = timm.data.resolve_model_data_config(network), None
    if subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        names = [info.index_to_description(i).split(",")[0] for i in range(info.num_classes())]
    config = network.pretrained_cfg
    return NetworkInfo(
        network,
        classes=config.get("label_names") or names,
        output="embedding" if _is_headless(network) else "auto",
        name=".".join(filter(None, (config.get("architecture"), config.get("tag")))),
        **measure_transform(timm.data.create_transform(**data), data["input_size"][0], data),
    )


def _measure_processor(name: str, channels: int, place: dict[str, Any]) -> dict[str, Any]:
    processors = import_optional("transformers").AutoImageProcessor
    try:
        processor = processors.from_pretrained(name, trust_remote_code=False, **place)
    except Exception as error:
        if str(error).startswith("Can't load image processor"):  # there is none
            return {}
        return {"doubt": f"it does not load: {' '.join(str(error).split()).split('. ')[0]}"}

    def transform(picture: Any) -> Tensor:
        return processor(images=picture, return_tensors="pt")["pixel_values"][0]

    return measure_transform(transform, channels, processor.to_dict())


def huggingface_info(network: Any, name: str, **place: Any) -> NetworkInfo:
    """From its config, and the image processor at ``place`` in the repository ``name``."""
    config = network.config
    names = [
        config.id2label.get(index, str(index)).split(",")[0] for index in range(config.num_labels)
    ]
    is_unnamed = names == [f"LABEL_{index}" for index in range(len(names))]
    problems = {"multi_label_classification": "multilabel", "regression": "regression"}
    problem = (
        getattr(config, "problem_type", "")
        if "ForImageClassification" in type(network).__name__
        else ""
    )
    kind = problems.get(problem, "auto")
    return NetworkInfo(
        network,
        classes=None if is_unnamed else names,
        output="segmentation" if "SemanticSegmentation" in type(network).__name__ else kind,
        name=name or None,
        **(_measure_processor(name, getattr(config, "num_channels", 3), place) if name else {}),
    )


def is_detector(network: nn.Module) -> bool:
    return type(network).__module__.startswith("torchvision.models.detection")


def detector_info(detector: Any) -> NetworkInfo:
    """A torchvision detector up to its dense head, fed as its own transform would feed it."""
    steps = copy.deepcopy(detector.transform).eval()
    to_tensor = import_optional("torchvision").transforms.functional.to_tensor

    def transform(picture: Any) -> Tensor:
        batch = steps([to_tensor(picture)])[0]
        height, width = batch.image_sizes[0]
        return batch.tensors[0, :, :height, :width]

    measured = measure_transform(transform, len(steps.image_mean), vars(steps))
    info = NetworkInfo(DetectorHeads(detector), output="raw", **measured)
    return info._replace(resize="stretch", name=type(detector).__name__)  # no object is cut off


def network_info(network: nn.Module) -> NetworkInfo:
    """The metadata that a network in memory carries, if any."""
    if getattr(network, "pretrained_cfg", None):
        return timm_info(network)
    if any(base.__module__.startswith("transformers.") for base in type(network).__mro__):
        return huggingface_info(network, getattr(network, "name_or_path", ""))
    if is_detector(network):
        return detector_info(network)
    return NetworkInfo(network)
