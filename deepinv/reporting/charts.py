"""The charts of a run, as pictures that the report and wandb both show."""

import warnings
from collections.abc import Mapping, Sequence
from io import BytesIO

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from torch import Tensor

Gaps = Mapping[str, Mapping[str, float]]

_COLOURS = {"noise": "tab:gray", "real": "tab:green"}
_CURVES = ("loss", "accuracy", "quantization", "ntk")
_MOST_TICKS = 60


def _picture(figure: Figure) -> Image.Image:
    buffer = BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the report's table has the names
        figure.savefig(buffer, format="png", dpi=100)
    return Image.open(buffer).convert("RGB")


def curves(rows: Sequence[Mapping[str, float]]) -> Image.Image | None:
    """A panel for the loss, for each of its terms and for the accuracy, if any were logged."""
    names = dict.fromkeys(name for row in rows for name in row)
    shown = [name for name in names if name.partition("/")[0] in _CURVES]
    if not shown:
        return None
    across = min(len(shown), 3)
    down = -(-len(shown) // across)
    figure = Figure((3.7 * across, 2.5 * down), layout="constrained")
    for index, name in enumerate(shown, start=1):
        axes = figure.add_subplot(down, across, index)
        steps, values = zip(*((row["step"], row[name]) for row in rows if name in row), strict=True)
        axes.plot(steps, values, marker="." if len(steps) < 50 else None)
        axes.set_title(name, fontsize=11, parse_math=False)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    return _picture(figure)


def by_layer(gaps: Gaps, label: str) -> Image.Image:
    """A line for each set of images, along the layers of the first."""
    layers = list(next(iter(gaps.values())))
    figure = Figure((11.1, 4.5), layout="constrained")
    axes = figure.add_subplot()
    for name, values in gaps.items():
        line = [values.get(layer, float("nan")) for layer in layers]
        axes.plot(line, marker=".", label=name, color=_COLOURS.get(name))
    ticks = range(0, len(layers), -(-len(layers) // _MOST_TICKS))
    names = [layers[i] if len(layers[i]) <= 32 else f"…{layers[i][-31:]}" for i in ticks]
    axes.set_xticks(ticks, names, rotation=90, fontsize=8, parse_math=False)
    if len(gaps) > 1 and all(gap > 0 for values in gaps.values() for gap in values.values()):
        axes.set_yscale("log")
    axes.set_ylabel(label)
    axes.grid(alpha=0.3)
    axes.legend()
    return _picture(figure)


def by_window(scores: Sequence[float], threshold: float) -> Image.Image:
    figure = Figure((11.1, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="window", ylabel="drift score", yscale="log")
    axes.plot(range(1, len(scores) + 1), scores, marker=".", label="score")
    axes.axhline(threshold, color="tab:red", linestyle="--", label="threshold")
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend()
    return _picture(figure)


def by_ratio(rows: Sequence[Mapping[str, float | None]], chosen: float) -> Image.Image:
    figure = Figure((11.1, 3.5), layout="constrained")
    labels = {"fidelity": "estimated fidelity", "onnx_latency_ms": "ms in ONNX Runtime"}
    for index, (key, label) in enumerate(labels.items(), start=1):
        axes = figure.add_subplot(1, 2, index, xlabel="ratio", ylabel=label)
        known = [row for row in rows if row[key] is not None]
        axes.plot(*([row[k] or 0.0 for row in known] for k in ("ratio", key)), marker="o")
        axes.axvline(chosen, color="tab:green", linestyle="--", label="chosen")
        axes.grid(alpha=0.3)
        axes.legend()
    return _picture(figure)


def heat_maps(kernels: Mapping[str, Tensor]) -> Image.Image:
    """Each kernel, scaled to a unit diagonal so that a few large gradients do not hide the rest."""
    figure = Figure((5.5 * len(kernels), 4.6), layout="constrained")
    for index, (name, kernel) in enumerate(kernels.items(), start=1):
        axes = figure.add_subplot(1, len(kernels), index)
        lengths = kernel.diagonal().sqrt().clamp(min=1e-15)
        cosines = kernel / lengths / lengths[:, None]
        figure.colorbar(axes.imshow(cosines.numpy()), label="cosine")
        axes.set(title=name, xlabel="image", ylabel="image")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _picture(figure)


def spectra(eigenvalues: Mapping[str, Tensor]) -> Image.Image:
    """The positive ones, which are in falling order."""
    figure = Figure((7.4, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="rank", ylabel="eigenvalue")
    for name, values in eigenvalues.items():
        positive = values[values > 0].tolist()
        axes.plot(range(1, len(positive) + 1), positive, marker=".", label=name)
    axes.grid(alpha=0.3)
    axes.legend()
    return _picture(figure)
