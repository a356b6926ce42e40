"""The public jobs on a model in memory: ``invert``, ``quantize``, ``prune`` and ``distill``."""
