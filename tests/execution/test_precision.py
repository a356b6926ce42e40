"""``exact_fp32`` turns every reduced precision off, and puts back what the caller had set."""

import pytest
import torch
from torch import backends

from deepinv.execution import precision
from deepinv.execution.precision import exact_fp32

NEWER = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
OLDER = [
    torch.get_float32_matmul_precision,
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
]
SETTINGS = {
    "default": lambda: None,
    "older": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "older, off": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "newer": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, off": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "newer, for all": lambda: setattr(backends, "fp32_precision", "tf32"),
}


def flags():
    found = [one.fp32_precision for one in NEWER]
    for read in OLDER:
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


@pytest.mark.parametrize("name", SETTINGS)
def test_the_flags_are_off_inside_and_as_they_were_afterwards(name):
    with exact_fp32():  # which undoes this test's own settings
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = True
        SETTINGS[name]()
        before = flags()
        with pytest.raises(KeyError), precision._without_tf32():
            inside = flags()
            raise KeyError
        after = flags()
        backends.fp32_precision = "none"
    assert inside[:6] == ["ieee"] * 4 + ["highest", False]
    assert inside[6] is False or before[6] == "mixed"
    assert after == before


def test_it_nests_and_turns_autocast_off():
    before, x = flags(), torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with exact_fp32():
            with exact_fp32():
                assert (x @ x).dtype == torch.float32
            assert backends.cudnn.allow_tf32 is False
        assert (x @ x).dtype == torch.bfloat16
    assert flags() == before
