"""Find the feature maps of any network by their shapes, and match a student's with a teacher's."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.compression.pruning.layers import Weighted
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, kept
from deepinv.modules.copies import frozen, recording_outputs
from deepinv.modules.watching import watching

_MAX_PAIRS = 2  # the coarsest maps, which tell most about the answer
_MAX_CHANNELS = 4096  # an adapter's cost grows with their cube
_MAX_EXTRA_TOKENS = 8  # before the patches: a class token, and any registers
_PATCH_SIZES = (2, 4, 8, 14, 16, 32, 64)  # those of the common vision transformers
_MAX_LOST_MARGIN = 0.15  # the share of a side that unpadded convolutions take, as in Inception
_MAX_SIZE_RATIO = 1.3  # two maps count as equally large within this factor, well under a stride


def _is_patch_grid(rows: int, height: int) -> bool:
    """Whether an image of this ``height`` has so many ``rows`` of a transformer's patches.

    This keeps a detector's (images, scores, boxes) from being taken for tokens.
    """
    if height % rows == 0 and height // rows <= max(_PATCH_SIZES):
        return True
    return any(abs(rows - height / patch_size) < 1 for patch_size in _PATCH_SIZES)


def _tokens_as_map(tokens: Tensor, size: tuple[int, ...]) -> Tensor | None:
    """A transformer's ``tokens`` as a feature map, if they fit an image of ``size``.

    They are shaped (images, tokens, channels). The patches come last, row by row.
    """
    height, width = size
    _, token_count, channel_count = tokens.shape
    rows = math.isqrt(token_count * height // width)
    columns = round(rows * width / height)
    extra_tokens = token_count - rows * columns
    if rows < 2 or channel_count < 2 or not 0 <= extra_tokens <= _MAX_EXTRA_TOKENS:
        return None
    if not _is_patch_grid(rows, height):
        return None
    return tokens[:, extra_tokens:].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def _covers_image(x: Tensor, size: tuple[int, ...]) -> bool:
    """Whether the last two axes of ``x`` are about the image's ``size`` over a power of two."""
    halvings = round(math.log2(size[0] / max(x.shape[2], 1)))
    stride = 2 ** max(0, halvings)
    margin = _MAX_LOST_MARGIN if stride > 1 else 0
    return all(
        side > 1 and abs(side - image_side / stride) <= 1 + margin * side
        for side, image_side in zip(x.shape[2:], size, strict=True)
    )


def as_map(output: Any, size: tuple[int, ...]) -> Tensor | None:
    """A layer's ``output`` as (images, channels, rows, columns), if it is a map of the image."""
    x = output[0] if isinstance(output, tuple) and output else output
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    if x.ndim == 3:
        return _tokens_as_map(x, size)
    if x.ndim == 4:
        from_channels_last = x.permute(0, 3, 1, 2)
        for candidate in (x, from_channels_last):
            if _covers_image(candidate, size):
                return candidate
    return None


def known_map(output: Any, model: ImageModel) -> Tensor:
    """``as_map``, for a layer of ``model`` that is known to give one."""
    feature_map = as_map(output, model.input_size[1:])
    assert feature_map is not None
    return feature_map


def layers_named(model: ImageModel, names: Iterable[str]) -> dict[str, nn.Module]:
    return {name: model.network.get_submodule(name) for name in names}


@torch.no_grad()
def last_maps(model: ImageModel, example: Tensor) -> dict[int, str]:
    """For each height of feature map, the name of the last layer that gives one and runs once."""
    calls: Counter[str] = Counter()
    rows_by_layer: dict[str, int] = {}
    token_counts = set()

    def record(name: str, _: nn.Module, __: Any, output: Any) -> None:
        calls[name] += 1
        feature_map = as_map(output, model.input_size[1:])
        if feature_map is None:
            return
        image_count, channel_count, rows, _columns = feature_map.shape
        if image_count == len(example) and channel_count <= _MAX_CHANNELS:
            rows_by_layer[name] = rows
            if isinstance(output, Tensor) and output.ndim == 3:
                token_counts.add(output.shape[1])

    with ExitStack() as stack, frozen(model):
        for name, layer in model.network.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(partial(record, name)))
        model(example)

    last_layers = {}
    for name, rows in rows_by_layer.items():
        is_attention = rows in token_counts  # (images, heads, tokens, tokens) can look like a map
        if calls[name] == 1 and not is_attention:
            last_layers[rows] = name
    return last_layers


def pair_layers(teacher: dict[int, str], student: dict[int, str]) -> list[tuple[str, str]]:
    """The pairs of layers to compare, as the teacher's name and the student's.

    They give the coarsest maps of about equal size, or else the coarsest of each network. The
    arguments come from ``last_maps``.
    """
    pairs = []
    for teacher_rows in sorted(teacher):
        for student_rows in student:
            smaller, larger = sorted((teacher_rows, student_rows))
            if larger < _MAX_SIZE_RATIO * smaller:
                pairs.append((teacher[teacher_rows], student[student_rows]))
    if not pairs and teacher and student:
        return [(teacher[min(teacher)], student[min(student)])]
    return pairs[:_MAX_PAIRS]


@torch.no_grad()
def kept_channels(
    teacher: ImageModel, student: ImageModel, plan: Plan, names: list[str], example: Tensor
) -> dict[str, Tensor]:
    """For the maps of the named layers, the teacher's channels that ``plan`` left the student.

    A map's channels are taken to be those of the latest convolution or linear layer that wrote so
    many. A map without such a layer is left out.
    """
    with frozen(student), recording_outputs(layers_named(student, names)) as student_outputs:
        student(example)
    writers = {
        name: layer
        for name, layer in teacher.network.named_modules()
        if isinstance(layer, Weighted)
    }
    latest_kept_by_width: dict[int, list[int]] = {}
    channels_by_map = {}

    def record_writer(name: str, _: Tensor, __: Tensor) -> None:
        layer = writers[name]
        width = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
        latest_kept_by_width[width] = kept(plan, name, "out", width)

    def record_map(name: str, _: Tensor, output: Tensor) -> None:
        teacher_width = known_map(output, teacher).shape[1]
        student_width = known_map(student_outputs[name], student).shape[1]
        if student_width == teacher_width:
            channels = list(range(teacher_width))
        else:
            channels = latest_kept_by_width.get(teacher_width, [])
        if len(channels) == student_width:
            channels_by_map[name] = torch.tensor(channels)

    with watching(writers, record_writer), watching(layers_named(teacher, names), record_map):
        teacher(example)
    return channels_by_map
