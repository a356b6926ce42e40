"""Functions that CUDA's autocast keeps in float32, by the name of their operator."""

import torch
from torch import nn
from torch.nn import functional as F

import deepinv
from tests.layers import Call
from tests.reference import close

UNDER_AUTOCAST = {
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "group_norm": lambda x: F.group_norm(x, 2),
    "softmax.int": lambda x: x.softmax(1),
    "log_softmax.int": lambda x: F.log_softmax(x, 1),
    "logsumexp": lambda x: x.logsumexp(1),
}


def check_autocast(name, device):
    model, x = (
        Call(lambda x, f: UNDER_AUTOCAST[name](f(x)), nn.Linear(4, 4)).to(device),
        torch.randn(3, 4, 4),
    )
    with torch.autocast(device, torch.bfloat16):
        expected, (found, _) = model(x.to(device)), deepinv.jvp(model, x.to(device), x)
    assert found.dtype == expected.dtype
    close(found, expected, 1e-5 if expected.dtype == torch.float32 else 2e-2)
    return found.dtype
