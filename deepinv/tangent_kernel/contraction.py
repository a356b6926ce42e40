"""Rows of the Jacobian, dense or as factors, and their inner products."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.torch_internals import onednn_linear

_BAND = 64  # rows of a symmetric product that are multiplied at a time
_EXPANDED_VALUES = 2**21  # of dense rows that are made from factors at a time, on the CPU


class Factors(NamedTuple):
    """The rows of a matrix product's weight: a sum over positions of outer products.

    ``gradients`` is (outputs, samples, groups, positions, width of the layer's output), and
    ``inputs`` is (samples, groups, positions, width of its input). With ``paired`` they are
    multiplied as they are, and otherwise expanded to dense rows, a few columns at a time.
    """

    gradients: Tensor
    inputs: Tensor
    paired: bool

    @property
    def nbytes(self) -> int:
        return self.gradients.nbytes + self.inputs.nbytes


def factors_are_cheaper(positions: int, wide: int, narrow: int, pairs: int) -> bool:
    """Than dense rows, for two samples that have ``pairs`` of outputs to compare."""
    return positions**2 * (narrow + pairs * (wide + 1)) < pairs * wide * narrow


def factors_are_smaller(positions: int, wide: int, narrow: int, outputs: int) -> bool:
    """Than half a sample's dense rows, whose fresh memory then costs more than expanding."""
    return 2 * positions * (outputs * wide + narrow) < outputs * wide * narrow


class Rows(NamedTuple):
    """Rows of the Jacobian, for some samples.

    By parameter index: ``columns`` of an (outputs, samples, values) ``matrix``, or ``apart``.
    """

    matrix: Tensor
    columns: dict[int, slice]
    apart: dict[int, Tensor | Factors]

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes + sum(part.nbytes for part in self.apart.values())

    def parts(self) -> dict[int, Tensor | Factors]:
        return {index: self.matrix[..., span] for index, span in self.columns.items()} | self.apart


def _dense(part: Tensor | Factors) -> Tensor:
    if isinstance(part, Tensor):
        return part
    return torch.einsum("angto,ngti->angoi", part.gradients, part.inputs).flatten(2)


def _expanded(part: Factors, step: int) -> Iterator[Tensor]:
    """Dense rows, as (samples, outputs, values), for ``step`` of the layer's channels at a time."""
    for gradients in part.gradients.split(step, -1):
        outputs, samples, groups, positions, _ = gradients.shape
        columns = gradients.permute(1, 2, 3, 0, 4).reshape(samples, groups, positions, -1)
        rows = columns.mT @ part.inputs
        yield rows.view(samples, groups, outputs, -1).transpose(1, 2).flatten(2)


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN where there is work for it: on AMD processors it is twice as fast as ``@``."""
    is_large = min(len(left), len(right)) >= 16 and left.shape[1] >= 512
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if is_large and has_onednn and left.is_cpu and left.dtype == torch.float32:
        return onednn_linear(left, right)
    return left @ right.T


def _gram(left: Tensor, right: Tensor, same: bool) -> Tensor:
    if not (same and left.is_cpu):
        return _times_transposed(left, right)
    result = left.new_empty(len(left), len(left))
    for start in range(0, len(left), _BAND):
        band = slice(start, start + _BAND)
        block = _times_transposed(left[start:], left[band])
        result[start:, band], result[band, start:] = block, block.T
    return result


def _factored(left: Factors, right: Factors, full: bool) -> Tensor:
    """One position of ``left`` at a time, which bounds the memory."""
    pattern = "ango,bmgso->ganbms" if full else "ango,amgso->ganms"
    total = None
    for gradients, inputs in zip(left.gradients.unbind(3), left.inputs.unbind(2), strict=True):
        near = torch.einsum("ngi,mgsi->gnms", inputs, right.inputs)[:, None]
        both = torch.einsum(pattern, gradients, right.gradients)
        part = both.mul_(near.unsqueeze(3) if full else near).sum((0, -1))
        total = part if total is None else total.add_(part)
    assert total is not None
    return total


def _by_expanding(left: Factors, right: Factors, full: bool) -> Tensor:
    """The dense rows stay in the cache, and never exist as a whole."""
    values = left.gradients.shape[:3].numel() * left.inputs.shape[-1]
    step = max(8, _EXPANDED_VALUES // values) if left.inputs.is_cpu else left.gradients.shape[-1]
    same, total = left is right, None
    others = None if same else _expanded(right, step)
    for rows in _expanded(left, step):
        other = rows if others is None else next(others)
        if full:
            gram = _gram(rows.flatten(0, 1), other.flatten(0, 1), same)
            part = gram.view(*rows.shape[:2], *other.shape[:2]).permute(1, 0, 3, 2)
        else:
            pairs = zip(rows.unbind(1), other.unbind(1), strict=True)
            part = torch.stack([_gram(a.contiguous(), b.contiguous(), same) for a, b in pairs])
        total = part if total is None else total.add_(part)
    assert total is not None
    return total


def _product(left: Tensor | Factors, right: Tensor | Factors, full: bool) -> Tensor:
    if isinstance(left, Factors) and isinstance(right, Factors):
        paired = left.paired and right.paired
        return (_factored if paired else _by_expanding)(left, right, full)
    same, left, right = left is right, _dense(left), _dense(right)
    if full:
        gram = _gram(left.flatten(0, 1), right.flatten(0, 1), same)
        return gram.view(*left.shape[:2], *right.shape[:2])
    return torch.stack([_gram(*pair, same) for pair in zip(left, right, strict=True)])


def inner(left: Rows, right: Rows, full: bool) -> Tensor:
    """(N, M, a, b) if ``full``, and otherwise only its diagonal (N, M, a)."""
    if left.columns == right.columns:
        total = _product(left.matrix, right.matrix, full)
        left_rows, right_rows = left.apart, right.apart
    else:  # the two batches took different paths through the model
        total = _product(left.matrix[..., :0], right.matrix[..., :0], full)
        left_rows, right_rows = left.parts(), right.parts()
    for index in sorted(left_rows.keys() & right_rows.keys()):
        total += _product(left_rows[index], right_rows[index], full)
    return total.permute(1, 3, 0, 2) if full else total.permute(1, 2, 0)
