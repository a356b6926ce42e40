"""Refuse a job whose images would make its checkpoint too large to write."""

import math

from deepinv.config import Distill, Making, Quantize, Synthesis
from deepinv.errors import JobError
from deepinv.models.classifier import Classifier
from deepinv.runtime.context import Context

_MOST_BYTES = 250 * 10**9


def pool_capacity(task: Distill, options: Synthesis) -> int:
    made = math.ceil(task.steps / options.every) * options.batch_size
    return task.images or min(task.pool_size, made)


def check_checkpoint_size(
    task: Distill | Making, options: Synthesis, model: Classifier, context: Context
) -> None:
    values, width = math.prod(model.input_size), context.precision.dtype.itemsize
    # An image in the making has a third more values than pixels, and Adam keeps two averages.
    if isinstance(task, Distill):
        pool = f"task.images={task.images}" if task.images else f"task.pool_size={task.pool_size}"
        parts = {f"synthesis.batch_size={options.batch_size}": 4 * options.batch_size * width}
        parts[pool] = pool_capacity(task, options) * width
    else:
        parts = {
            f"task.batch_size={task.batch_size}": 4 * min(task.batch_size, task.images) * width
        }
        parts[f"task.images={task.images}"] = task.images * isinstance(task, Quantize)
    if (size := values * sum(parts.values())) > _MOST_BYTES:
        raise JobError(
            f"{max(parts, key=parts.__getitem__)} and images of size {list(model.input_size)} make "
            f"a checkpoint of {size / 1e9:,.0f} GB, and the limit is {_MOST_BYTES / 1e9:.0f}"
        )
