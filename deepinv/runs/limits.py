"""Refuse a job whose images would make its checkpoint too large to write."""

import math

from deepinv.compression.distillation.budget import planned, with_recipe
from deepinv.compression.synthetic_providers import pool_capacity
from deepinv.errors import UserError
from deepinv.execution.context import Context
from deepinv.models.image_model import ImageModel
from deepinv.options import (
    DistillOptions,
    DistillRequest,
    InversionOptions,
    Options,
    QuantizeOptions,
    Recipe,
)
from deepinv.runs.config import Config

_MOST_BYTES = 250 * 10**9


def check_checkpoint_size(config: Config, model: ImageModel, context: Context) -> None:
    task: Options = config.task
    options = with_recipe(config, model).synthesis
    assert isinstance(task, DistillOptions | InversionOptions)
    if not isinstance(options, Recipe) or getattr(task, "control", "none") != "none":
        return
    if isinstance(task, DistillRequest):
        task = planned(task, model, config.student.ratio)
    values, width = math.prod(model.input_size), context.precision.dtype.itemsize
    # An image in the making has a third more values than pixels, and Adam keeps two averages.
    if isinstance(task, DistillOptions):
        pool = f"task.images={task.images}" if task.images else f"task.pool_size={task.pool_size}"
        parts = {f"synthesis.batch_size={options.batch_size}": 4 * options.batch_size * width}
        parts[pool] = pool_capacity(task, options) * width
    else:
        parts = {
            f"task.batch_size={task.batch_size}": 4 * min(task.batch_size, task.images) * width
        }
        parts[f"task.images={task.images}"] = task.images * isinstance(task, QuantizeOptions)
    if (size := values * sum(parts.values())) > _MOST_BYTES:
        raise UserError(
            f"{max(parts, key=parts.__getitem__)} and images of size {list(model.input_size)} make "
            f"a checkpoint of {size / 1e9:,.0f} GB, and the limit is {_MOST_BYTES / 1e9:.0f}"
        )
