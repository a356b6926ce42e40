"""Recurrent layers from primitive operations. The fused kernels have no forward rule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.torch_internals import pack_sequence_kernel

# Maps the input's and the hidden state's part of the gates, and the state, to the next state.
_Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    enter, forget, candidate, leave = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _gru(from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, -1)
    candidate = (from_input.chunk(3, -1)[2] + reset * from_hidden.chunk(3, -1)[2]).tanh()
    return [candidate + keep * (state[0] - candidate)]


def _plain(activation: Callable[[Tensor], Tensor]) -> _Cell:
    return lambda from_input, from_hidden, _: [activation(from_input + from_hidden)]


def _one_step(cell: _Cell, x: Tensor, state: Any, *weights: Any) -> Any:
    state = [state] if isinstance(state, Tensor) else list(state)
    state = cell(F.linear(x, *weights[::2]), F.linear(state[0], *weights[1::2]), state)
    return state[0] if len(state) == 1 else tuple(state)


def _one_direction(
    cell: _Cell, steps: Sequence[Tensor], state: list[Tensor], weights: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each step has rows for the sequences that are that long, which come first in ``state``."""
    outputs, projections = [], weights[len(weights) // 2 * 2 :]
    for step in steps:
        active = [one[: len(step)] for one in state]
        active = cell(step, F.linear(active[0], *weights[1::2]), active)
        for projection in projections:
            active[0] = F.linear(active[0], projection)
        outputs.append(active[0])
        state = [torch.cat((new, old[len(new) :])) for new, old in zip(active, state, strict=True)]
    return outputs, state


def _layers(cell: _Cell, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of ``torch.lstm``, for a padded or a packed batch."""
    if is_padded := isinstance(args[2], bool):
        *args, batch_first = args  # type: ignore[assignment]
        x = x.transpose(0, 1) if batch_first else x
        shape, sizes, x = x.shape[:2], [x.shape[1]] * len(x), x.flatten(0, 1)
    else:
        sizes, args = args[0].tolist(), args[1:]
    first, weights, has_biases, depth, dropout, training, is_bidirectional = args
    first, lasts = [first] if isinstance(first, Tensor) else first, []  # type: ignore[var-annotated]
    each = len(weights) // len(first[0])
    for layer in range(depth):
        x, outputs = F.dropout(x, dropout, training and layer > 0), []
        for order in (1, -1)[: 1 + is_bidirectional]:
            own = weights[each * len(lasts) :][:each]
            steps = F.linear(x, own[0], own[2] if has_biases else None).split(sizes)
            state = [one[len(lasts)] for one in first]
            hidden, state = _one_direction(cell, steps[::order], state, own)
            outputs.append(torch.cat(hidden[::order]))
            lasts.append(state)
        x = torch.cat(outputs, 1)
    if is_padded:
        x = x.unflatten(0, shape).transpose(0, int(batch_first))
    return x, *map(torch.stack, zip(*lasts, strict=True))


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    sizes = pack_sequence_kernel(x.detach(), lengths, batch_first)[1]
    steps = x.transpose(0, int(batch_first))
    return torch.cat([steps[time, :size] for time, size in enumerate(sizes.tolist())]), sizes


_CELLS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _plain(torch.tanh), "rnn_relu": _plain(F.relu)}
RECURRENT_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(torch, name): partial(_layers, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in _CELLS.items()},
    pack_sequence_kernel: _pack,
}
