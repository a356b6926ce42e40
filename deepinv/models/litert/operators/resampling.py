"""Pools, and the resizing of maps."""

import math
from collections.abc import Callable

import numpy as np

from deepinv.models.litert.operators.call import Call, Untranslatable
from deepinv.models.litert.operators.layers import Weights, convolved
from deepinv.models.litert.operators.movement import padded, taken
from deepinv.models.litert.operators.windows import Window, as_map
from deepinv.models.litert.tensors import LOWEST_CODE, Array, Tensor, integers, moved
from deepinv.models.litert.values import NHWC, Value, elementwise

# The options of LiteRT's resizing operators, by ONNX's name for where they place the pixels.
_RESIZE_OPTIONS = {
    "asymmetric": {},
    "half_pixel": {"halfPixelCenters": True},
    "align_corners": {"alignCorners": True},
}
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}
_SAME_PLACE = 1e-4  # in pixels. Float32's rounding of a place stays below it


def _pool_window(call: Call) -> Window:
    window = Window.of(call, kernel=call.get("kernel_shape"))
    if window.dilations != (1, 1):
        raise Untranslatable("with dilations")
    return window


def _pooled(name: str, x: Value, window: Window, fill: float = 0.0) -> Value:
    source, options = window.applied_to(x, fill)
    shape = (x.shape[0], *window.output_size(x), x.shape[1])
    height, width = window.kernel
    pooled = moved(name, [source.tensor], shape, filterHeight=height, filterWidth=width, **options)
    return Value(pooled, NHWC)


def _is_never_negative(tensor: Tensor) -> bool:
    if tensor.grid is not None:
        return tensor.grid.zero == LOWEST_CODE
    if tensor.producer is None:
        return False
    last_step = tensor.producer.options.get("fusedActivationFunction", tensor.producer.name)
    return last_step in ("RELU", "RELU6")


def max_pool(call: Call) -> Value:
    if len(call.shapes) > 1:
        raise Untranslatable("that returns indices")
    x = as_map(call.x)
    window = _pool_window(call).reaching(x, (1, *call.shape[2:])[-2:])
    # XNNPACK pads only with zeros.
    fill = 0.0 if _is_never_negative(x.tensor) else float(np.finfo(np.float32).min)
    return _pooled("MAX_POOL_2D", x, window, fill).reshaped(call.shape)


def _averaged_counts(x: Value, window: Window, size: tuple[int, ...], with_pads: bool) -> Array:
    """How many values ONNX averages for each pixel of an output of that ``size``."""
    counts = []
    for axis in range(2):
        (before, after), length = window.pads[axis], x.shape[2 + axis]
        starts = np.arange(size[axis]) * window.strides[axis] - before
        low, high = (-before, length + after) if with_pads else (0, length)
        counts.append(np.minimum(starts + window.kernel[axis], high) - np.maximum(starts, low))
    return np.outer(*counts)


def average_pool(call: Call) -> Value:
    """Averages over zeros as padding, and corrects the pixels that should have counted fewer."""
    x, size = as_map(call.x), (1, *call.shape[2:])[-2:]
    declared = _pool_window(call)
    window, area = declared.reaching(x, size), math.prod(declared.kernel)
    counts = _averaged_counts(x, declared, size, bool(call.get("count_include_pad", 0)))
    if call.grid is None:
        with_zeros = padded(x, [(0, 0), (0, 0), *window.pads])
        result = _pooled("AVERAGE_POOL_2D", with_zeros, Window(window.kernel, window.strides))
    else:  # LiteRT's integer pool is 15 times slower than this convolution, and keeps its grid
        channels = x.shape[1]
        weights = Weights.uniform(window.kernel, np.full(channels, 1 / area), np.zeros(channels))
        result = convolved(x, weights, window, call.grid)
    if (counts != area).any():
        result = elementwise("MUL", result, area / counts, grid=call.grid)
    return result.reshaped(call.shape)


def _source_places(mode: str, length: int, new_length: int, scale: float) -> Array:
    """Where each pixel of a resized axis lies on the old one."""
    pixels = np.arange(new_length, dtype=np.float32)
    if new_length == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return pixels
    if mode == "align_corners":
        return pixels * (length - 1) / (new_length - 1)
    if mode == "asymmetric":
        return pixels / np.float32(scale)
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (pixels + 0.5) / np.float32(scale) - 0.5
    raise Untranslatable(f"with coordinate_transformation_mode={mode}")


def _wanted_places(call: Call) -> list[Array]:
    """For each axis, the places on the input from which ONNX takes the output's pixels."""
    x, mode = call.x, call.get("coordinate_transformation_mode", "half_pixel")
    scales = np.array(call.shape) / x.shape
    if len(call.array(2, ())):
        scales[list(call.get("axes", range(x.rank)))] = call.array(2)
    axes = zip(x.shape, call.shape, scales, strict=True)
    places = [_source_places(mode, length, new_length, scale) for length, new_length, scale in axes]
    if call.get("mode", "nearest") == "nearest":
        places = list(map(_NEAREST[call.get("nearest_mode", "round_prefer_floor")], places))
    return [axis.clip(0, length - 1) for axis, length in zip(places, x.shape, strict=True)]


def _has_native_places(call: Call, wanted: list[Array], mode: str) -> bool:
    """Whether LiteRT's operator, in that ``mode``, takes its pixels from the ``wanted`` places."""
    if call.x.rank != 4 or call.x.shape[:2] != call.shape[:2]:
        return False
    for length, places in zip(call.x.shape[2:], wanted[2:], strict=True):
        native = _source_places(mode, length, len(places), len(places) / length)
        if call.get("mode", "nearest") == "nearest":
            if len(places) % length or mode != "asymmetric":  # a tie might be rounded otherwise
                return False
            native = np.floor(native)
        if not np.allclose(native.clip(0, length - 1), places, rtol=0, atol=_SAME_PLACE):
            return False
    return True


def _interpolated(x: Value, axis: int, places: Array) -> Value:
    """``x`` at those ``places`` of an axis, each between its two neighbours."""
    below, above = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
    if (below == above).all():
        return taken(x, axis, below)
    shares = (places - below).reshape(-1, *[1] * (x.rank - axis - 1))
    lower = elementwise("MUL", taken(x, axis, below), 1 - shares, grid=x.grid)
    upper = elementwise("MUL", taken(x, axis, above), shares, grid=x.grid)
    return elementwise("ADD", lower, upper, grid=x.grid)


def resize(call: Call) -> Value:
    kind = call.get("mode", "nearest")
    if kind == "cubic" or call.get("antialias", 0):
        raise Untranslatable("that is cubic or antialiased")
    if call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Untranslatable("with keep_aspect_ratio_policy")
    x, wanted = call.x, _wanted_places(call)
    for mode, options in _RESIZE_OPTIONS.items():
        if x.shape != call.shape and _has_native_places(call, wanted, mode):
            name = "RESIZE_NEAREST_NEIGHBOR" if kind == "nearest" else "RESIZE_BILINEAR"
            x = x.in_order(NHWC)
            inputs = [x.tensor, integers(call.shape[2:])]
            return x.holding(moved(name, inputs, x.stored(call.shape), **options))
    for axis, places in enumerate(wanted):
        x = _interpolated(x, axis, places)
    return x
