"""BatchNorm on each rank's own images, with running statistics that all ranks share."""

import torch
from torch import nn

from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, synchronize
from deepinv.distributed.collectives import all_reduce_sum
from deepinv.distributed.group import Group
from deepinv.errors import UserError, setting
from deepinv.options import TrainingOptions
from deepinv.torch_internals import BatchNormBase, copy_each_


def check_local_batch(options: TrainingOptions, group: Group) -> None:
    """Refuse a batch that leaves a rank too few images to normalise by itself."""
    if options.sync_batchnorm is False and options.batch_size < 2 * group.size:
        raise UserError(
            f"{setting('sync_batchnorm')}=false needs 2 images on each of the {group.size} ranks, "
            f"and {setting('batch_size')} is {options.batch_size}"
        )


def keep_batchnorm_local(model: nn.Module) -> None:
    """Stop the layers that would synchronize by themselves. The others stay as they are."""
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm | SyncBatchNorm):
            synchronize(layer, None, sync=False)


@torch.no_grad()
def average_running_statistics(layers: list[BatchNormBase], group: Group) -> None:
    """Give ``layers`` the mean over the ranks, in one collective that the host does not await."""
    buffers = [layer.running_mean for layer in layers] + [layer.running_var for layer in layers]
    statistics = [buffer for buffer in buffers if buffer is not None]
    if not statistics or not group.communicates:
        return
    flat = torch.cat(statistics)
    all_reduce_sum(flat, group)
    means = (flat / group.size).split([len(buffer) for buffer in statistics])
    copy_each_(statistics, list(means))
