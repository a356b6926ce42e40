"""The spectrum of a model's tangent kernel, and its alignment with a student's."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from deepinv.tangent_kernel.kernel import alignment, centred, trace_of


class KernelSummary(NamedTuple):
    """The summary's figures, the report's lines and charts, and the tensors to save."""

    results: dict[str, Any]
    lines: dict[str, str]
    charts: Callable[[], dict[str, Image]]
    tensors: dict[str, Tensor]


def summarise_kernels(kernels: Mapping[str, Tensor], kind: str) -> KernelSummary:
    """``kernels`` holds that of ``model``, and may hold that of ``student``."""
    traces = {role: trace_of(kernel) for role, kernel in kernels.items()}
    spectra = {role: torch.linalg.eigvalsh(trace).flip(0) for role, trace in traces.items()}
    tensors: dict[str, Tensor] = {}
    for role, kernel in kernels.items():
        prefix = "" if role == "model" else f"{role}_"
        tensors |= {f"{prefix}kernel": kernel.contiguous(), f"{prefix}eigenvalues": spectra[role]}
    trace, values = traces["model"], spectra["model"]
    rank = float(values.sum().square() / values.square().sum().clamp(min=math.ulp(0)))
    lines = {
        "kernel": f"{kind}, of shape {tuple(kernels['model'].shape)}",
        "spectrum": f"largest eigenvalue {values[0]:.4g}, effective rank {rank:.1f}",
    }
    plain = about_mean = None
    if "student" in traces:
        plain = alignment(trace, traces["student"])
        about_mean = alignment(centred(trace), centred(traces["student"]))
        texts = ("undefined" if one is None else f"{one:.4f}" for one in (plain, about_mean))
        lines["alignment"] = "{} with the student; centred, {}".format(*texts)
    results = {
        "images": len(trace),
        "kind": kind,
        "largest_eigenvalue": float(values[0]),
        "effective_rank": rank,
        "alignment": plain,
        "centred_alignment": about_mean,
    }

    def draw() -> dict[str, Image]:
        from deepinv.reporting import charts  # Matplotlib takes half a second to load

        return {"kernel": charts.heat_maps(traces), "spectrum": charts.spectra(spectra)}

    return KernelSummary(results, lines, draw, tensors)
