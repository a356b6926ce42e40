"""Refuse a copy of a model that does not behave like the model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from deepinv.errors import UserError
from deepinv.execution.global_modes import eager
from deepinv.execution.precision import no_tf32
from deepinv.modules.copies import named_layers
from deepinv.modules.outputs import tensors_of
from deepinv.torch_internals import (
    BUFFER_TABLE,
    buffer_table,
    has_hooks,
    pre_hook_table,
    replace_tables,
)

_ADVICE = "Let its hooks reach the model through self, a closure or their module argument"
_probing = threading.RLock()


@contextmanager
def refusing_stray_writes(model: nn.Module, twin: nn.Module) -> Iterator[None]:
    """Raise if running ``twin`` in this block sets an attribute of ``model`` and not its own."""
    twins = dict(named_layers(twin))
    pairs = [(name, old, twins[name]) for name, old in named_layers(model) if name in twins]
    before = [(dict(vars(old)), dict(vars(new)), set(pre_hook_table(old))) for _, old, new in pairs]
    try:
        yield
    finally:  # a stray write is also the cause of an AttributeError in the block
        for (name, old, new), (olds, news, hooks) in zip(pairs, before, strict=True):
            path = f"{name}." if name else ""
            for key, value in tuple(vars(old).items()):
                is_stray = value is not olds.get(key) and vars(new).get(key) is news.get(key)
                if is_stray and key not in ("training", BUFFER_TABLE):
                    raise UserError(
                        f"deepinv runs a copy of the model, and that sets {path}{key} on the "
                        f"original. {_ADVICE}"
                    )
            if pre_hook_table(old).keys() - hooks - pre_hook_table(new).keys():
                raise UserError(
                    f"layer {name!r} gained a hook while a copy of the model ran, which the copy "
                    "lacks. Run the model once before this call"
                )


def _outputs(model: nn.Module, x: Tensor) -> list[Tensor]:
    """In evaluation mode, with the same random numbers each time, and leaving no attribute."""
    before = [(layer, dict(vars(layer))) for layer in model.modules()]
    try:
        for layer, _ in before:
            buffers = {k: v if v is None else v.clone() for k, v in buffer_table(layer).items()}
            replace_tables(layer, buffers=buffers)
        model.eval()
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            return [output.detach().double() for output in tensors_of(model(x.clone()))]
    finally:
        for layer, state in before:
            for key in vars(layer).keys() - state.keys():
                del vars(layer)[key]
            vars(layer).update(state)


def _same(left: list[Tensor], right: list[Tensor]) -> bool:
    return [x.shape for x in left] == [x.shape for x in right] and all(
        (a - b).nan_to_num(0, 0, 0).norm() <= 1e-4 * b.nan_to_num(0, 0, 0).norm()
        for a, b in zip(left, right, strict=True)
    )


def check_copy(model: nn.Module, twin: nn.Module, example: Tensor) -> None:
    """If ``model`` has hooks, raise unless ``twin`` gives the same output for ``example``."""
    if not any(map(has_hooks, model.modules())):
        return
    with _probing, torch.no_grad(), no_tf32.hold(), eager.hold():
        try:
            expected = _outputs(model, example)
        except Exception:  # no fault of the copy: the caller's own pass will report it
            return
        with refusing_stray_writes(model, twin):
            found = _outputs(twin, example)
        if not _same(found, expected) and _same(_outputs(model, example), expected):
            raise UserError(
                f"deepinv runs a copy of the model, and that gives another output. {_ADVICE}"
            )
