"""Make an ``ImageModel`` of a network, and check that it runs as described."""

from typing import Any, NamedTuple

import torch

from deepinv.errors import UserError, error_context, oom_hint, setting, warn
from deepinv.execution.context import Context
from deepinv.models.checks import check_size, check_statistics, check_weights, is_cheap_to_try
from deepinv.models.class_names import plain, split_wordnet_ids
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.advice import advice_on
from deepinv.models.input_range.conventions import ZERO_TO_ONE, Convention
from deepinv.models.input_range.memory import Memory
from deepinv.models.output_guess import answers_of, guess_outputs, masked_classes, read_as
from deepinv.models.outputs.kind import kinds_for
from deepinv.models.sources.detector_heads import DetectorHeads
from deepinv.models.sources.metadata import NetworkInfo
from deepinv.models.sources.preprocessing import Framing
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import tensors_of
from deepinv.options import ModelOptions
from deepinv.statistics.layers import Layer, are_untrained, has_running_statistics, has_statistics

_UNKNOWN_INPUT = "the model does not say how it was fed in training"


def _doubt(info: NetworkInfo) -> str:
    return f"the model's own preprocessing cannot be reproduced, since {info.doubt}"


def _framing(info: NetworkInfo, options: ModelOptions) -> Framing:
    resize = options.resize or ("crop" if options.crop else info.resize)
    if resize is None:
        advice = f"Give images of the model's size, or set {setting('resize')} to crop or stretch"
        return Framing(refusal=f"{_doubt(info)}. {advice}")
    is_newly_stretched = options.resize == "stretch" and info.resize != "stretch"
    usual_crop = None if is_newly_stretched else info.crop
    return Framing(options.crop or usual_crop or 1.0, resize == "stretch")


def _input_format(info: NetworkInfo, options: ModelOptions) -> dict[str, Any]:
    """The arguments of ``ImageModel`` that say how it is fed."""
    size = options.input_size or info.input_size
    mean, std = options.mean or info.mean, options.std or info.std
    if size is None or mean is None or std is None:
        unknown = {"input_size": size, "mean": mean, "std": std}
        keys = ", ".join(setting(key) for key, value in unknown.items() if value is None)
        cause = _doubt(info) if info.doubt else _UNKNOWN_INPUT
        raise UserError(f"{cause}. Give {keys}")
    scale = options.scale or info.scale
    is_bgr = (options.channel_order or info.channel_order) == "bgr"
    for key, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, size[0]):
            raise UserError(
                f"{setting(key)} has {len(values)} values, which does not fit {size[0]} input "
                "channel(s)"
            )
    if scale == 1 and max(mean) > 2:
        raise UserError(
            f"{setting('mean')}={list(mean)} lies outside images in [0, 1]. If the model takes "
            f"values from 0 to 255, set {setting('scale')}=255"
        )
    if is_bgr and size[0] != 3:
        raise UserError(f"{setting('channel_order')}=bgr needs 3 input channels, not {size[0]}")
    to_rgb = slice(None, None, -1 if is_bgr else 1)
    return {
        "input_size": tuple(size),
        "mean": [value / scale for value in mean][to_rgb],
        "std": [value / scale for value in std][to_rgb],
        "framing": _framing(info, options),
        "is_bgr": is_bgr,
    }


class FilledIn(NamedTuple):
    """``info`` with the ``mean`` and ``std`` that fit the network's ``memory``, and a ``note``."""

    info: NetworkInfo
    memory: Memory
    note: str


def filled_in(info: NetworkInfo, options: ModelOptions, context: Context) -> FilledIn | None:
    """``None`` if anything gives a ``mean`` or ``std``, or if the network remembers nothing."""
    size = options.input_size or info.input_size
    is_left_out = _says_nothing(info) and not (options.mean or options.std)
    if not is_left_out or size is None or not is_cheap_to_try(size):
        return None
    memory = Memory.of_network(info.network, size, ZERO_TO_ONE, context)
    if memory.inputs is None:
        return None
    advice = advice_on(memory.inputs, is_bgr=options.channel_order == "bgr")
    keys = f"{setting('mean')}, {setting('std')}"
    if advice.convention is None:
        raise UserError(f"{_UNKNOWN_INPUT}. Give {keys}. Its {advice.text}")
    mean, std, scale = advice.convention
    factor = (options.scale or scale) / scale
    info = info._replace(
        mean=[factor * value for value in mean], std=[factor * value for value in std], scale=scale
    )
    note = f"Its mean and std were left out, and are filled in: its {advice.text}"
    return FilledIn(info, memory, note)


def is_fed_as_its_source_says(model: ImageModel, info: NetworkInfo) -> bool:
    if info.mean is None or info.std is None:
        return False
    if len(info.mean) not in (1, model.input_size[0]):  # its first layer was changed
        return False
    source, given = Convention(info.mean, info.std, info.scale), Convention.of(model)
    return all(torch.allclose(source.value_of(x), given.value_of(x), atol=0.01) for x in (0, 1))


def wrap(role: str, info: NetworkInfo, options: ModelOptions, context: Context) -> ImageModel:
    """``info.network``, moved in place to the job's device. ``options`` overrule its metadata."""
    model = ImageModel(info.network, classes=(), name=info.name, **_input_format(info, options))
    model.is_kind_given = options.output != "auto"
    given_kind = kinds_for(options.output)[0] if model.is_kind_given else None
    with oom_hint(setting("input_size")), frozen(context.place(model)):
        check_statistics(role, model.network)
        with error_context(f"{role} cannot take images of size {list(model.input_size)}"):
            check_size(model, context.world.device)
            answers = answers_of(model, context)
        with error_context(f"{role} cannot be read"), torch.no_grad():
            if given_kind is None:
                model.outputs = guess_outputs(model, answers, info, options, context)
            else:
                model.outputs = read_as(given_kind, answers)
            kind, main = model.kind, model.outputs.read(answers.output)
            count = kind.scores(main).shape[1] if kind.has_classes else 0
            if kind.has_classes:
                model.masked_classes = masked_classes(model, answers)
        is_finite = all(x.isfinite().all() for x in tensors_of(kind.select(answers.output)))
        check_weights(role, model.network, has_finite_output=is_finite)
    names, model.wordnet_ids = split_wordnet_ids(options.classes or info.classes or ())
    if options.classes and count and len(names) != count:
        raise UserError(
            f"{role} has {count} outputs, but {setting('class_names')} names {len(names)} "
            f"classes, from {names[0]!r} to {names[-1]!r}. Remove any heading"
        )
    model.output_names = tuple(names if options.classes else kind.output_names(names))
    model.classes = tuple(names if len(names) == count else map(str, range(count))) or ("",)
    return model


def exportable(model: ImageModel) -> ImageModel:
    """``model``, for a job that exports it. A kind that is given asks for a detector's body."""
    network = model.network
    if isinstance(network, DetectorHeads) and model.is_kind_given:
        network.drop_tail()
    elif isinstance(network, DetectorHeads) and network.is_two_stage:
        raise UserError(
            f"{model.name} is a two-stage detector, whose box heads cannot be compressed or "
            "exported. To take only its backbone and its region proposal head, set "
            f"{setting('output')}=raw"
        )
    return model


def warn_of_lost_tail(original: ImageModel) -> None:
    """For a job whose result is a PyTorch network, which learns only the ``original``'s body."""
    if not original.has_tail:
        return
    if isinstance(original.network, DetectorHeads):
        warn(
            f"{original.name} keeps all its layers, but the result returns what its head does: "
            "decode the boxes and suppress overlaps after it. "
            f"{setting('output')}=raw confirms this"
        )
    else:
        shapes = ", ".join(str(list(head.shape[1:])) for head in original.outputs.heads.values())
        warn(
            f"the result returns the last float tensors of {original.name}, of shape {shapes} for "
            "each image, without the nodes that select, sort, round or transpose them"
        )


def _says_nothing(info: NetworkInfo) -> bool:
    return info.mean is None and info.doubt is None


def _fed_like(info: NetworkInfo, model: ImageModel, options: ModelOptions) -> NetworkInfo:
    """With ``model``'s normalisation and order of channels, unless ``options`` give their own."""
    order = options.channel_order or ("bgr" if model.is_bgr and not options.mean else "rgb")
    step = -1 if order == "bgr" else 1
    scale = options.scale or 1
    mean = (scale * model.mean).flatten().tolist()[::step]
    std = (scale * model.std).flatten().tolist()[::step]
    return info._replace(mean=mean, std=std, scale=1, channel_order=order)


def _check_classes(role: str, model: ImageModel, teacher: ImageModel) -> None:
    if len(model.classes) != len(teacher.classes):
        raise UserError(
            f"{role} has {len(model.classes)} outputs, but the teacher has "
            f"{len(teacher.classes)} classes"
        )
    names, expected = list(map(plain, model.classes)), list(map(plain, teacher.classes))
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
    info = info._replace(
        input_size=teacher.input_size, classes=teacher.classes, output=teacher.kind.name
    )
    if _says_nothing(info) or not trained:
        info = _fed_like(info, teacher, options)
    student = wrap("student", info, options, context)
    student.framing = teacher.framing
    _check_classes("student", student, teacher)
    if student.input_size != teacher.input_size:
        raise UserError("student must have the teacher's input size")
    student.outputs = student.outputs.imitating(teacher.outputs)
    return student


def trainee(student: ImageModel, teacher: ImageModel) -> ImageModel:
    """``student``, which may come from an earlier job, as the one to take ``teacher``'s place."""
    student = student.for_job()
    student.outputs = student.outputs.imitating(teacher.outputs)
    if missing := [name for name in teacher.outputs.heads if name not in student.outputs.heads]:
        warn(
            f"the student has no output in the shape of the teacher's output {', '.join(missing)}, "
            "so the result returns None there, and its ONNX file leaves that out"
        )
    return student


def _wrap_second(
    role: str, info: NetworkInfo, options: ModelOptions, model: ImageModel, context: Context
) -> ImageModel:
    """A network that looks at ``model``'s images: fed as its metadata says, or else like that."""
    info = info._replace(input_size=info.input_size or model.input_size)
    info = _fed_like(info, model, options) if _says_nothing(info) else info
    second = wrap(role, info, options, context)
    if second.input_size[0] != model.input_size[0]:
        raise UserError(
            f"{role} takes {second.input_size[0]} channel(s), and model {model.input_size[0]}"
        )
    return second.eval().requires_grad_(False)


def wrap_verifier(
    info: NetworkInfo, options: ModelOptions, model: ImageModel, context: Context
) -> ImageModel:
    if not model.kind.has_classes:
        raise UserError(f"a verifier judges classes, and the model's output is {model.kind.name}")
    verifier = _wrap_second("verifier", info, options, model, context)
    _check_classes("verifier", verifier, model)
    return verifier


def wrap_prior(
    info: NetworkInfo, options: ModelOptions, model: ImageModel, context: Context
) -> ImageModel:
    if not has_statistics(info.network):
        raise UserError("prior has no BatchNorm layer with running statistics to borrow")
    return _wrap_second("prior", info._replace(output="raw"), options, model, context)


def has_initial_statistics(network: torch.nn.Module) -> bool:
    """Whether it has running statistics, and they are all still 0 and 1."""
    return are_untrained(
        [Layer("", one) for one in network.modules() if has_running_statistics(one)]
    )
