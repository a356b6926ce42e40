"""Turn the settings under ``model``, ``student`` or ``verifier`` into a classifier that runs."""

import torch

from deepinv import config
from deepinv.data.labels import plain
from deepinv.errors import JobError, blaming, sized_by
from deepinv.models.classifier import Classifier
from deepinv.models.moments import load_moments
from deepinv.models.sources import SOURCES, Found, Request
from deepinv.models.weights import load_weights
from deepinv.runtime.context import Context
from deepinv.runtime.modules import frozen
from deepinv.statistics.layers import Layer, are_untrained, has_running_statistics
from deepinv.statistics.moments import Moments
from deepinv.statistics.recorder import FeatureStatistics


def _find(role: str, options: config.Model, teacher: Classifier | None, context: Context) -> Found:
    if options.source not in SOURCES:
        raise JobError(f"{role}={options.source} gives no network, and this task needs one")
    key, name = (
        ("factory", options.factory) if options.source == "custom" else ("name", options.name)
    )
    if name is None:
        raise JobError(f"{role}={options.source} needs {role}.{key}")
    pretrained = options.pretrained and options.weights is None
    classes = options.classes or (teacher.classes if teacher else ())
    size = options.input_size or (teacher.input_size if teacher else None)
    ends = (None, None) if pretrained else (len(classes) or None, size[0] if size else None)
    context.draws.at("weights", role).seed_torch()
    with blaming(f"{role}.{key}={name}"):
        found = SOURCES[options.source](Request(name, pretrained, options.options, *ends))
    if options.weights is not None:
        opt_in = f"{role}.trust_pickle"
        load_weights(found.network, options.weights, trust=options.trust_pickle, opt_in=opt_in)
    return found


def count_classes(role: str, model: Classifier, context: Context) -> int:
    """Run ``model`` once, which shows that it takes its input size, and if it ends in softmax."""
    size, channels = model.input_size, model.input_size[0]
    for key, values in (("mean", model.mean), ("std", model.std)):
        if len(values) not in (1, channels):
            raise JobError(
                f"{role}.{key} has {len(values)} values, which does not fit {channels} input "
                "channel(s)"
            )
    failure = f"{role} cannot classify images of size {list(size)}"
    with sized_by(f"{role}.input_size"), blaming(failure), torch.no_grad(), frozen(model):
        images = torch.rand(2, *size, generator=torch.Generator().manual_seed(0))
        answer = model(context.precision.place(images))
    model.ends_in_softmax = bool((answer >= 0).all() and ((answer.sum(1) - 1).abs() < 1e-4).all())
    return answer.shape[1]


def _classifier(role: str, options: config.Model, found: Found, context: Context) -> Classifier:
    size = options.input_size or found.input_size
    mean, std = options.mean or found.mean, options.std or found.std
    if size is None or mean is None or std is None:
        unknown = {"input_size": size, "mean": mean, "std": std}
        keys = ", ".join(f"{role}.{key}" for key, value in unknown.items() if value is None)
        raise JobError(f"the model does not say how it was fed in training. Give {keys}")
    crop = options.crop or found.crop or 1.0
    model = Classifier(found.network, (size[0], size[1], size[2]), mean, std, (), crop)
    count = count_classes(role, context.place(model), context)
    names = options.classes or found.classes or ()
    if options.classes and len(names) != count:
        raise JobError(f"{role} has {count} outputs, but {role}.classes names {len(names)} classes")
    model.classes = tuple(names if len(names) == count else map(str, range(count)))
    return model


def _normalised_like(found: Found, teacher: Classifier) -> Found:
    return found._replace(mean=teacher.mean.flatten().tolist(), std=teacher.std.flatten().tolist())


def _check_classes(role: str, model: Classifier, teacher: Classifier) -> None:
    if len(model.classes) != len(teacher.classes):
        raise JobError(
            f"{role} has {len(model.classes)} outputs, but the teacher has "
            f"{len(teacher.classes)} classes"
        )
    ours, theirs = (list(map(plain, one.classes)) for one in (model, teacher))
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise JobError(f"{role} has the teacher's classes in another order")


def _check_trained(role: str, options: config.Model, model: Classifier) -> None:
    """Random weights are an error, unless they were asked for."""
    layers = [Layer("", one) for one in model.modules() if has_running_statistics(one)]
    if (options.pretrained or options.weights) and are_untrained(layers):
        raise JobError(
            f"{role}: all running statistics are still 0 and 1, so it remembers nothing. Give "
            f"trained weights as {role}.weights"
        )


def build_model(
    role: str, options: config.Model, context: Context, teacher: Classifier | None = None
) -> Classifier:
    """The model under the key ``role``, with the same initial weights on every rank.

    A student takes its teacher's input size and classes, and its normalisation too unless it
    starts from trained weights that have their own.
    """
    found = _find(role, options, teacher, context)
    if teacher is None:
        return _classifier(role, options, found, context)
    found = found._replace(input_size=teacher.input_size, classes=teacher.classes)
    if found.mean is None or not (options.pretrained or options.weights):
        found = _normalised_like(found, teacher)
    model = _classifier(role, options, found, context)
    _check_classes(role, model, teacher)
    if model.input_size != teacher.input_size:
        raise JobError(f"{role} must have the teacher's input size")
    return model


def build_verifier(
    options: config.Verifier | None, teacher: Classifier, context: Context
) -> Classifier | None:
    """It is fed as its own metadata says, and otherwise like the teacher."""
    if options is None or options.source == "none":
        if options is not None and (options.name or options.factory or options.weights):
            raise JobError("the verifier has settings but no source. Add one, as in verifier=timm")
        return None
    found = _find("verifier", options, teacher, context)
    found = found._replace(input_size=found.input_size or teacher.input_size)
    found = _normalised_like(found, teacher) if found.mean is None else found
    model = _classifier("verifier", options, found, context)
    _check_classes("verifier", model, teacher)
    _check_trained("verifier", options, model)
    if model.input_size[0] != teacher.input_size[0]:
        raise JobError(
            f"verifier takes {model.input_size[0]} channel(s), and model {teacher.input_size[0]}"
        )
    return model.eval()


def inputs_of(
    settings: config.Config, **models: Classifier | None
) -> dict[str, list[torch.Tensor]]:
    """By setting, the tensors that must not change before a job resumes."""
    inputs: dict[str, list[torch.Tensor]] = {
        role: [*one.parameters(), *one.buffers()] for role, one in models.items() if one is not None
    }
    if (path := settings.statistics.targets) is not None:
        moments = sorted(load_moments(path).items())
        inputs["statistics.targets"] = [x for _, one in moments for x in (one.mean, one.var)]
    return inputs


def statistics_targets(settings: config.Config, model: Classifier) -> dict[str, Moments]:
    """The moments in ``statistics.targets``, once it is clear that there is something to match."""
    path = settings.statistics.targets
    with blaming("statistics.targets"):
        targets = {} if path is None else load_moments(path)
    try:
        FeatureStatistics(model.network, targets=targets)
    except ValueError as error:
        culprit = "model" if path is None else f"statistics.targets={path}"
        raise JobError(f"{culprit}: {error}") from error
    if not targets:
        _check_trained("model", settings.model, model)
    return targets
