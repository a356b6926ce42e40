"""A few steps that make drawn images excite a model as photographs do.

Unrefined, they drive no feature far, and so would miss a range that is clipped.
"""

from contextlib import closing, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.rng import RngKey
from deepinv.images.views import jitter
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.channels import Channels
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import Output, tensors_of
from deepinv.statistics.layers import has_statistics
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.targets import Targets

STEPS = 12
_RATE, _STATISTICS_WEIGHT, _OUTPUT_WEIGHT = 0.025, 3.0, 0.5


def _doubt(model: ImageModel, output: Output, draws: Tensor) -> Tensor | None:
    """How far each image is from a confident output, of a class or score that its draw picks."""
    if model.kind.has_classes:
        return model.kind.target_loss(output, draws % len(model.classes), 0.0)
    terms = []
    for y in tensors_of(output):
        if y.requires_grad and y.ndim > 1 and (channels := Channels.of(y)).is_score.any():
            scores = y.movedim(channels.axis, 1)[:, channels.is_score]
            best = scores.reshape(*scores.shape[:2], -1).amax(2).clamp(min=1e-12).log()
            # In detectors the first score often says whether there is any object.
            picked = best.gather(1, draws[:, None] % best.shape[1])[:, 0]
            terms.append(-(picked + best[:, 0] / 2 + best.amax(1) / 2))
    return torch.stack(terms).mean(0) if terms else None


@torch.enable_grad()
def refined(
    model: ImageModel,
    images: Tensor,
    rng: RngKey,
    shard: slice,
    *,
    steps: int = STEPS,
    targets: Targets | None = None,
    coarse: tuple[int, ...] | None = None,
) -> Tensor:
    """One batch of ``images``, moved towards the model's statistics and confident outputs.

    ``shard`` holds their global indices, and ``targets`` replace running statistics. It does not
    communicate. Where the model gives no gradient, the images come back as they are. For two steps
    in three, the model sees them at the size ``coarse``, which saves time.
    """
    size, network = images.shape[2:], model.measured()
    grids = [
        images.new_zeros(*images.shape[:2], *(-(-side // cell) for side in size)).requires_grad_()
        for cell in (1, 2, 4, 8)
    ]

    def current() -> Tensor:
        smooth = sum(F.interpolate(one, size, mode="bilinear") for one in grids[1:])
        return (images + (grids[0] + smooth)).clamp(0, 1)

    optimizer = torch.optim.Adam(grids, _RATE, betas=(0.5, 0.9))
    draws = rng.at("targets").integers(shard, 2**31).to(images.device)
    is_measured = bool(targets) or has_statistics(network)
    stats = FeatureStatistics(network, targets=targets, sync=False) if is_measured else None
    with frozen(model), closing(stats) if stats else nullcontext():
        for step in range(steps if len(images) else 0):
            views = jitter(current(), rng.at(step), shard, shift=0.06, flip=False)
            if coarse and 3 * (step + 1) <= 2 * steps:
                views = F.adaptive_avg_pool2d(views, (coarse[0], coarse[1]))
            with stats or nullcontext():
                output = model(views)
            loss = _STATISTICS_WEIGHT * stats.loss() if stats else images.new_zeros(())
            if (doubt := _doubt(model, output, draws)) is not None:
                loss = loss + _OUTPUT_WEIGHT * doubt.mean()
            if not loss.requires_grad:
                break
            try:
                gradients = torch.autograd.grad(loss, grids, materialize_grads=True)
            except RuntimeError as error:  # an operator without a derivative
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                break
            for grid, gradient in zip(grids, gradients, strict=True):
                grid.grad = gradient.nan_to_num(0, 0, 0)
            optimizer.step()
    return current().detach()
