"""Invert, quantize, prune and distil a vision model without its data, on any number of devices."""

from importlib import import_module
from typing import TYPE_CHECKING

from deepinv.version import __version__ as __version__

__all__ = [
    "DriftMonitor",
    "FeatureStatistics",
    "Moments",
    "Statistics",
    "SyncBatchNorm",
    "calibrate",
    "compare",
    "convert_sync_batchnorm",
    "distill",
    "invert",
    "jacobian",
    "jvp",
    "jvp_penalty",
    "load_pruned",
    "load_statistics",
    "ntk",
    "ntk_vector_product",
    "opaque",
    "prune",
    "quantize",
    "record_statistics",
    "run",
]

_MODULES = {
    **dict.fromkeys(
        ("calibrate", "compare", "distill", "invert", "prune", "quantize"), "jobs.functions"
    ),
    "run": "jobs.pipeline",
    "jvp": "derivatives.jvp",
    "jacobian": "derivatives.jacobians",
    "opaque": "derivatives.opaque",
    "jvp_penalty": "derivatives.jvp",
    "SyncBatchNorm": "derivatives.sync_batchnorm",
    "convert_sync_batchnorm": "derivatives.sync_batchnorm",
    "load_pruned": "models.weights.loading",
    "Moments": "statistics.moments",
    "FeatureStatistics": "statistics.recorder",
    "Statistics": "statistics.targets",
    "load_statistics": "statistics.targets",
    "record_statistics": "statistics.batches",
    "DriftMonitor": "statistics.drift",
    "ntk": "tangent_kernel.kernel",
    "ntk_vector_product": "tangent_kernel.product",
}

if TYPE_CHECKING:
    from deepinv.derivatives.jacobians import jacobian
    from deepinv.derivatives.jvp import jvp, jvp_penalty
    from deepinv.derivatives.opaque import opaque
    from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, convert_sync_batchnorm
    from deepinv.jobs.functions import calibrate, compare, distill, invert, prune, quantize
    from deepinv.jobs.pipeline import run
    from deepinv.models.weights.loading import load_pruned
    from deepinv.statistics.batches import record_statistics
    from deepinv.statistics.drift import DriftMonitor
    from deepinv.statistics.moments import Moments
    from deepinv.statistics.recorder import FeatureStatistics
    from deepinv.statistics.targets import Statistics, load_statistics
    from deepinv.tangent_kernel.kernel import ntk
    from deepinv.tangent_kernel.product import ntk_vector_product
else:
    # Each name loads at its first use, so that the command line can answer without PyTorch.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
