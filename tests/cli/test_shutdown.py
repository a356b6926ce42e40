"""The message for a lack of memory names its cause."""

import re
from contextlib import ExitStack

import pytest
import torch

from deepinv.cli.shutdown import ExitReason
from deepinv.errors import oom_hint


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ([("task.micro_batch",)], r"out of memory\. Lower task.micro_batch$"),
        (
            [("task.micro_batch",), ("task.images", "the kernel")],
            r"out of memory for the kernel\. Lower task.images, in a new output_dir$",
        ),
        ([("task.batch_size",), (None, "a Gram matrix")], r"for a Gram matrix\. No setting"),
        ([], r"^(?!.*Lower).*out of memory.*1152921504606846976 bytes"),
    ],
)
def test_out_of_memory(hints, message):
    with pytest.raises(RuntimeError) as caught, ExitStack() as stack:
        for hint in hints:
            stack.enter_context(oom_hint(*hint))
        torch.empty(2**60, dtype=torch.uint8)
    reason = ExitReason.of(caught.value)
    assert reason.status == 2
    assert re.search(message, reason.message)
