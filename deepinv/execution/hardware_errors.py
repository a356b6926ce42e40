"""Tell a failure of the machine from a model's refusal of some input."""

import torch

from deepinv.errors import is_out_of_memory

# How PyTorch begins the errors that it passes on from NVIDIA's libraries.
_PHRASES = ("CUDA error", "cuDNN error", "CUBLAS_STATUS", "NCCL", "device-side")


def is_hardware_error(error: Exception) -> bool:
    """Whether ``error`` says nothing about the model.

    Code that tries something on a model, and has another way if that fails, must raise such an
    error again. The other way would hide it, and the other ranks would not take that way.
    """
    if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
        return True
    message = str(error)
    if "STATUS_NOT_SUPPORTED" in message:  # a kernel's limit on layouts or types
        return False
    return any(phrase in message for phrase in _PHRASES)
