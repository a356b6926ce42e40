"""Make an ``ImageModel`` of a network, and check that it runs as described."""

import torch

from deepinv.core.context import Context
from deepinv.core.modules import frozen
from deepinv.errors import UserError, error_context, oom_hint, setting
from deepinv.models.class_names import plain
from deepinv.models.image_model import ImageModel
from deepinv.models.metadata import NetworkInfo
from deepinv.options import ModelOptions
from deepinv.statistics.layers import Layer, are_untrained, has_running_statistics


def _count_classes(role: str, model: ImageModel, context: Context) -> int:
    """Run ``model`` once, which shows that it takes its input size, and if it ends in softmax."""
    size, channels = model.input_size, model.input_size[0]
    for key, values in (("mean", model.mean), ("std", model.std)):
        if len(values) not in (1, channels):
            raise UserError(
                f"{setting(key)} has {len(values)} values, which does not fit {channels} input "
                "channel(s)"
            )
    failure = f"{role} cannot classify images of size {list(size)}"
    with oom_hint(setting("input_size")), error_context(failure), torch.no_grad(), frozen(model):
        images = torch.rand(2, *size, generator=torch.Generator().manual_seed(0))
        answer = model(context.precision.place(images))
    model.ends_in_softmax = bool((answer >= 0).all() and ((answer.sum(1) - 1).abs() < 1e-4).all())
    return answer.shape[1]


def wrap(role: str, info: NetworkInfo, options: ModelOptions, context: Context) -> ImageModel:
    """``info.network``, moved in place to the job's device. ``options`` overrule its metadata."""
    size = options.input_size or info.input_size
    mean, std = options.mean or info.mean, options.std or info.std
    if size is None or mean is None or std is None:
        unknown = {"input_size": size, "mean": mean, "std": std}
        keys = ", ".join(setting(key) for key, value in unknown.items() if value is None)
        raise UserError(f"the model does not say how it was fed in training. Give {keys}")
    crop = options.crop or info.crop or 1.0
    model = ImageModel(info.network, (size[0], size[1], size[2]), mean, std, (), crop)
    count = _count_classes(role, context.place(model), context)
    names = options.classes or info.classes or ()
    if options.classes and len(names) != count:
        raise UserError(
            f"{role} has {count} outputs, but {setting('class_names')} names {len(names)} classes"
        )
    model.classes = tuple(names if len(names) == count else map(str, range(count)))
    return model


def _normalised_like(info: NetworkInfo, teacher: ImageModel) -> NetworkInfo:
    return info._replace(mean=teacher.mean.flatten().tolist(), std=teacher.std.flatten().tolist())


def _check_classes(role: str, model: ImageModel, teacher: ImageModel) -> None:
    if len(model.classes) != len(teacher.classes):
        raise UserError(
            f"{role} has {len(model.classes)} outputs, but the teacher has "
            f"{len(teacher.classes)} classes"
        )
    names, expected = (list(map(plain, one.classes)) for one in (model, teacher))
    if names != expected and sorted(names) == sorted(expected):
        raise UserError(f"{role} has the teacher's classes in another order")


def wrap_student(
    info: NetworkInfo,
    options: ModelOptions,
    teacher: ImageModel,
    context: Context,
    *,
    trained: bool,
) -> ImageModel:
    """It takes the teacher's size and classes, and its normalisation unless trained on another."""
    info = info._replace(input_size=teacher.input_size, classes=teacher.classes)
    if info.mean is None or not trained:
        info = _normalised_like(info, teacher)
    student = wrap("student", info, options, context)
    _check_classes("student", student, teacher)
    if student.input_size != teacher.input_size:
        raise UserError("student must have the teacher's input size")
    return student


def wrap_verifier(
    info: NetworkInfo, options: ModelOptions, model: ImageModel, context: Context
) -> ImageModel:
    """It is fed as its own metadata says, and otherwise like ``model``."""
    info = info._replace(input_size=info.input_size or model.input_size)
    info = _normalised_like(info, model) if info.mean is None else info
    verifier = wrap("verifier", info, options, context)
    _check_classes("verifier", verifier, model)
    if verifier.input_size[0] != model.input_size[0]:
        raise UserError(
            f"verifier takes {verifier.input_size[0]} channel(s), and model {model.input_size[0]}"
        )
    return verifier.eval()


def has_initial_statistics(network: torch.nn.Module) -> bool:
    """Whether it has running statistics, and they are all still 0 and 1."""
    return are_untrained(
        [Layer("", one) for one in network.modules() if has_running_statistics(one)]
    )
