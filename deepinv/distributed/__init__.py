"""Process groups, shards and differentiable collectives: all use of ``torch.distributed``."""
