"""The safetensors file of a drift monitor.

It has ``<layer>.centre`` and ``<layer>.spread``, over the reference, of each channel's mean and
deviation. The rest is JSON in its metadata. It holds nothing of any single sample.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from deepinv.errors import UserError, error_context
from deepinv.files import save_tensors
from deepinv.statistics.baseline import Baseline
from deepinv.statistics.origin import Origin

FILE = "monitor.safetensors"
METADATA_KEY = "deepinv.monitor"


class MonitorFile(NamedTuple):
    """``at`` and ``views`` say where the layers are measured, as in ``Statistics``."""

    baseline: Baseline
    at: str
    views: dict[str, int | str]
    origin: Origin

    def write(self, path: Path) -> None:
        baseline = self.baseline
        tensors = {f"{name}.centre": x for name, x in baseline.means.items()}
        tensors |= {f"{name}.spread": x for name, x in baseline.spreads.items()}
        description = {
            "window": baseline.window,
            "false_alarms": baseline.false_alarms,
            "threshold": baseline.threshold,
            "layer_thresholds": baseline.layer_thresholds,
            "at": self.at,
            "views": self.views,
            "origin": self.origin.as_dict(),
        }
        save_tensors(tensors, path, {METADATA_KEY: json.dumps(description)})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "MonitorFile":
        """From the file, or from the run folder that holds it."""
        path = Path(path).expanduser()
        path = path / FILE if path.is_dir() else path
        with error_context(f"cannot read {path}"), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if METADATA_KEY not in metadata:
                raise UserError("it holds no drift monitor. Write one with DriftMonitor.save")
            saved = json.loads(metadata[METADATA_KEY])
            layers = saved["layer_thresholds"]
            # Copies, since the file may be written again while they are in use.
            means = {name: file.get_tensor(f"{name}.centre").clone() for name in layers}
            spreads = {name: file.get_tensor(f"{name}.spread").clone() for name in layers}
            for name, mean in means.items():
                is_sound = mean.shape == spreads[name].shape and mean.isfinite().all()
                if not (is_sound and (spreads[name] > 0).all()):
                    raise UserError(f"its figures for layer {name!r} are damaged")
            baseline = Baseline(
                window=saved["window"],
                false_alarms=saved["false_alarms"],
                threshold=saved["threshold"],
                layer_thresholds=layers,
                means=means,
                spreads=spreads,
            )
            return cls(baseline, saved["at"], saved["views"], Origin(**saved["origin"]))
