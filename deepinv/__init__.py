"""Invert, quantize, prune and distil a vision model without its data, on any number of devices."""

from deepinv.api.distillation import distill, prune
from deepinv.api.inversion import invert
from deepinv.api.quantization import quantize
from deepinv.derivatives.forward import jvp
from deepinv.derivatives.jacobians import jacobian
from deepinv.derivatives.opaque import opaque
from deepinv.derivatives.penalty import jvp_penalty
from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, convert_sync_batchnorm
from deepinv.models.weights import load_pruned
from deepinv.statistics.moments import Moments
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.tangent_kernel.kernel import ntk
from deepinv.tangent_kernel.product import ntk_vector_product
from deepinv.version import __version__ as __version__

__all__ = [
    "FeatureStatistics",
    "Moments",
    "SyncBatchNorm",
    "convert_sync_batchnorm",
    "distill",
    "invert",
    "jacobian",
    "jvp",
    "jvp_penalty",
    "load_pruned",
    "ntk",
    "ntk_vector_product",
    "opaque",
    "prune",
    "quantize",
]
