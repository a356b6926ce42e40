"""cuDNN's rule for recurrent layers: a call in evaluation mode has no backward pass."""

import torch
from torch._C import _len_torch_function_stack
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

from tests.pretend_gpu.memory import is_on_gpu

KERNELS = "lstm", "gru", "rnn_tanh", "rnn_relu"


def _refuse(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class _Rule(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **kwargs or {})
        is_kernel = any(func is getattr(torch, name) for name in KERNELS)
        if is_kernel and is_on_gpu(args[0]) and torch.backends.cudnn.enabled:
            is_packed = not isinstance(args[3], bool)
            is_training = args[7] if is_packed else args[6]
            for output in outputs:
                if output.requires_grad and not is_training:
                    output.register_hook(_refuse)
        return outputs


def _swap_modes(modes):
    """Put ``modes`` in place of the active function modes, and return those. Innermost is last."""
    active = [_pop_mode() for _ in range(_len_torch_function_stack())][::-1]
    for mode in modes:
        _push_mode(mode)
    return active


def with_cudnn_rule(kernel):
    """The rule lies under all other function modes, since one of them may replace the kernel."""

    def call(*args):
        other_modes = _swap_modes([])
        _swap_modes([_Rule(), *other_modes])
        try:
            return kernel(*args)
        finally:
            _swap_modes(other_modes)

    return call
