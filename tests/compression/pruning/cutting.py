"""A pruning without its recovery, for the tests of this folder."""

from deepinv.compression.pruning.pruner import Pruner
from deepinv.execution.progress import Silent
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import apply_plan
from deepinv.modules.copies import faithful_copy
from tests.commands import cpu_context, views


def wrapped(network, size=(2, 6, 6)):
    return ImageModel(network, size, [0.0], [1.0], "abc").double().eval()


def pruned(teacher, ratio, images):
    """The student and its plan."""
    student = faithful_copy(teacher)
    pruner = Pruner(teacher, ratio, images[:2], cpu_context().world)
    plan = pruner.survey(views(images), views(images.flip(3)), Silent()).plan(ratio)
    apply_plan(student.eval().network, plan)
    for refit in pruner.refits(student, plan, views(images)):
        refit()
    return student, plan
