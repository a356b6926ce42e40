"""Exact feature statistics and forward-mode derivatives, on any number of devices."""

from deepinv.derivatives.forward import jvp
from deepinv.derivatives.penalty import jvp_penalty
from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, convert_sync_batchnorm
from deepinv.statistics.moments import Moments
from deepinv.statistics.recorder import FeatureStatistics

__version__ = "0.1.0"

__all__ = [
    "FeatureStatistics",
    "Moments",
    "SyncBatchNorm",
    "convert_sync_batchnorm",
    "jvp",
    "jvp_penalty",
]
