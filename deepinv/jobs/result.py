"""What ``quantize``, ``prune`` and ``distill`` return."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from deepinv.reporting.output import JobOutput


class Result:
    """A compressed model and its figures, the same on every rank. Print it for a short summary.

    Attributes:
        model: A module from RGB images in [0, 1], NCHW, to what the original returned. After
            ``quantize`` it runs the ONNX file in ONNX Runtime. Otherwise ``model.network`` is the
            bare PyTorch network.
        summary: What ``summary.json`` holds.
    """

    def __init__(self, model: nn.Module, output: JobOutput) -> None:
        self.model, self.output = model, output
        self.summary: dict[str, Any] = output.report.summary

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model's files, ``summary.json`` and ``report.html``, over any of those names.

        It does not communicate, so one rank may call it, or all.
        """
        folder = Path(folder).expanduser()
        self.output.save_files(folder)
        self.output.save_summary(folder)

    def __repr__(self) -> str:
        return self.output.report.text()
