"""Pair a candidate's outputs with the original's, or refuse outputs that are not the same."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.outputs.head import Head

Order = tuple[int, ...]  # of the axes of one image's output


class Pairing(NamedTuple):
    """The candidate's output ``source`` stands for a ``head``, with its axes in that ``order``.

    A batch lies along its ``batch_axis``, which is ``None`` for a batch of one image.
    """

    head: Head
    source: str
    order: Order
    batch_axis: int | None

    def arranged(self, rows: Tensor) -> Tensor:
        """The ``rows`` of the candidate's output, one for each image, in the head's shape."""
        sizes = [self.head.shape[1 + axis] for axis in self.order]
        axes = [1 + self.order.index(axis) for axis in range(len(sizes))]
        return rows.reshape(len(rows), *sizes).permute(0, *axes)


def names_in_files(original: ImageModel) -> dict[str, str]:
    """For each head of the original, what an ONNX file of it calls that tensor."""
    heads, network = original.outputs.heads, original.network
    if isinstance(network, OnnxNetwork):
        names = [value.name for value in network.runtime.session.get_outputs()]
        return dict(zip(heads, names, strict=True))
    return {name: f"output_{name}" if name[:1].isdigit() else name for name in heads}


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _orders(head: Head, moved_channels: int) -> list[Order]:
    """The head's own order of axes, and those with its channels at the other end.

    ``moved_channels`` is 1 if the candidate takes NHWC for the original's NCHW, and -1 for the
    reverse. Its maps then most likely differ in the same way, so that order comes first.
    """
    axes = tuple(range(len(head.shape) - 1))
    shifts = [moved_channels, 0, 1, -1] if len(axes) == 3 else [0, 1, -1]
    return [axes[shift:] + axes[:shift] for shift in shifts]


def _pairing(head: Head, name: str, y: Tensor, batch: int, moved_channels: int) -> Pairing | None:
    """If the candidate's output ``y`` has the values of ``head``, in any usual layout."""
    shape, batch_axis = list(y.shape), None
    if head.channels is not None and not y.is_floating_point():
        return None
    if batch > 1:
        if batch not in shape:
            return None
        batch_axis = shape.index(batch)
        del shape[batch_axis]
    for order in _orders(head, moved_channels):
        if _without_ones(shape) == _without_ones([head.shape[1 + axis] for axis in order]):
            return Pairing(head, name, order, batch_axis)
    return None


def _text(name: str, shape: Sequence[object], dtype: str = "") -> str:
    return f"{name or 'a tensor'} of shape [{', '.join(map(str, shape))}]{dtype}"


def _difference(original: ImageModel, outputs: Mapping[str, Any]) -> str:
    found = []
    for name, y in outputs.items():
        if not isinstance(y, Tensor):
            found.append(f"{name}, which is no tensor")
        elif y.is_floating_point():
            found.append(_text(name, y.shape))
        else:
            found.append(_text(name, y.shape, f" in {str(y.dtype).removeprefix('torch.')}"))
    names = names_in_files(original)
    heads = original.outputs.heads.values()
    expected = [_text(names[head.name], ["images", *head.shape[1:]]) for head in heads]
    text = (
        f"its outputs are not the original's. It returns {' and '.join(found) or 'no tensor'}, and "
        f"the original {' and '.join(expected)}"
    )
    if not original.has_tail:
        return text
    return (
        f"{text}, before the steps that select, sort or round. No error can be measured after "
        "those, so give the candidate without them"
    )


def pair_outputs(
    original: ImageModel, outputs: Mapping[str, Any], *, batch: int, moved_channels: int
) -> list[Pairing]:
    """A pairing for each of the original's tensors that has a row for each image.

    ``outputs`` are the candidate's for one ``batch``. They are paired by their names, or else by
    their order, or else by their shapes if those leave no choice.
    """
    if len(outputs) != len(original.outputs.heads):
        raise UserError(_difference(original, outputs))
    file_names = names_in_files(original)
    by_name: list[list[Pairing]] = []
    by_order: list[list[Pairing]] = []
    by_shape: list[list[Pairing]] = []
    for head, in_same_place in zip(original.outputs.heads.values(), outputs, strict=True):
        if head.shape[:1] != (2,):  # a head's shape is for two images
            continue
        tensors = ((name, y) for name, y in outputs.items() if isinstance(y, Tensor))
        tried = (_pairing(head, name, y, batch, moved_channels) for name, y in tensors)
        fitting = [pairing for pairing in tried if pairing is not None]
        names = (head.name, file_names[head.name])
        by_name.append([pairing for pairing in fitting if pairing.source in names])
        by_order.append([pairing for pairing in fitting if pairing.source == in_same_place])
        by_shape.append(fitting)
    for choices in (by_name, by_order, by_shape):
        pairings = [fitting[0] for fitting in choices if len(fitting) == 1]
        if len({pairing.source for pairing in pairings}) == len(choices):
            return pairings
    if all(by_shape):
        raise UserError(
            f"{_difference(original, outputs)}. Neither their names nor their order tell which is "
            "which"
        )
    raise UserError(_difference(original, outputs))
