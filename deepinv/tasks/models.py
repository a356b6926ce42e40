"""Turn the settings under ``model`` or ``student`` into a classifier that is known to run."""

import torch

from deepinv import config
from deepinv.errors import JobError, blaming
from deepinv.models.classifier import Classifier
from deepinv.models.sources import SOURCES, Found, Request
from deepinv.models.weights import load_weights
from deepinv.runtime.context import Context
from deepinv.runtime.modules import frozen


def _find(role: str, options: config.Model, teacher: Classifier | None) -> Found:
    key, name = (
        ("factory", options.factory) if options.source == "custom" else ("name", options.name)
    )
    if name is None:
        raise JobError(f"{role}={options.source} needs {role}.{key}")
    pretrained = options.pretrained and options.weights is None
    classes = options.classes or (teacher.classes if teacher else ())
    size = options.input_size or (teacher.input_size if teacher else None)
    ends = (None, None) if pretrained else (len(classes) or None, size[0] if size else None)
    with blaming(f"{role}.{key}={name}"):
        found = SOURCES[options.source](Request(name, pretrained, options.options, *ends))
    if options.weights is not None:
        opt_in = f"{role}.trust_pickle"
        load_weights(found.network, options.weights, trust=options.trust_pickle, opt_in=opt_in)
    return found


def build_model(
    role: str, options: config.Model, context: Context, teacher: Classifier | None = None
) -> Classifier:
    """The model under the key ``role``, with the same initial weights on every rank.

    A student takes its teacher's input size and classes, and its normalisation too unless it
    starts from trained weights that have their own.
    """
    context.draws.at("weights", role).seed_torch()
    found = _find(role, options, teacher)
    if teacher is not None:
        found = found._replace(input_size=teacher.input_size, classes=teacher.classes)
        if found.mean is None or not (options.pretrained or options.weights):
            found = found._replace(
                mean=teacher.mean.flatten().tolist(), std=teacher.std.flatten().tolist()
            )
    size = options.input_size or found.input_size
    mean, std = options.mean or found.mean, options.std or found.std
    if size is None or mean is None or std is None:
        unknown = {"input_size": size, "mean": mean, "std": std}
        keys = ", ".join(f"{role}.{key}" for key, value in unknown.items() if value is None)
        raise JobError(f"the model does not say how it was fed in training. Give {keys}")
    for key, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, size[0]):
            raise JobError(f"{role}.{key}={list(values)} does not fit {size[0]} input channel(s)")
    model = context.place(Classifier(found.network, (size[0], size[1], size[2]), mean, std, ()))

    failure = f"{role} cannot classify images of size {list(size)}"
    with blaming(failure), torch.no_grad(), frozen(model):
        count = model(context.precision.place(torch.zeros(2, *size))).shape[1]
    names = options.classes or found.classes or ()
    if len(names) != count and (options.classes or teacher):
        source = f"{role}.classes names" if options.classes else "the teacher has"
        raise JobError(f"{role} has {count} outputs, but {source} {len(names)} classes")
    if teacher is not None and (model.input_size, count) != (
        teacher.input_size,
        len(teacher.classes),
    ):
        raise JobError(f"{role} must have the teacher's input size and number of classes")
    model.classes = tuple(names if len(names) == count else map(str, range(count)))
    return model
