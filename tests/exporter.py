"""The ONNX exporter builds its table of operators anew for each file, which is half of its time."""

from functools import cache

import torch

_export = torch.onnx.export


@cache
def _keep_the_table():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


def reuse_the_table():
    """From this process's first export on, so that a test without one imports nothing."""

    def export(*args, **options):
        _keep_the_table()
        return _export(*args, **options)

    torch.onnx.export = export
