"""A trial that has a second way to fall back on must not hide a failure of the machine."""

import pytest
import torch
from torch import nn

import deepinv
from deepinv.derivatives.jvp import penalty_obstacle


class FailsOnce(nn.Linear):
    """Raises ``message`` at its first call with an input for which ``when`` is true."""

    def __init__(self, message, when):
        super().__init__(2, 1)
        messages = [message]

        def fail(_, inputs):
            if messages and when(inputs[0]):
                raise RuntimeError(messages.pop())

        self.register_forward_pre_hook(fail)


def has_tangent(x):
    return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def test_a_gpus_error_is_no_reason_to_drop_the_jvp_penalty():
    x = torch.ones(2, 2)
    assert "no rule" in penalty_obstacle(FailsOnce("no rule", has_tangent), x, None)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        penalty_obstacle(FailsOnce("CUDA error: an illegal memory access", has_tangent), x, None)


def test_a_kernel_does_not_try_another_layout_after_a_gpus_error():
    model = FailsOnce("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", lambda x: len(x) == 1)
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        deepinv.ntk(model, torch.arange(8.0).view(4, 2))
