"""Read and write weights as safetensors, which hold no code."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from deepinv.errors import JobError


def save_weights(network: nn.Module, path: Path) -> None:
    state = network.state_dict()
    save_file(
        {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in state.items()}, path
    )


def load_weights(network: nn.Module, path: Path) -> None:
    """Fill every tensor of ``network`` from ``path``, or name the file and what does not fit."""
    try:
        network.load_state_dict(load_file(path))
    except (OSError, SafetensorError) as error:
        raise JobError(f"cannot read {path} as safetensors: {error}") from error
    except RuntimeError as error:
        raise JobError(f"{path} does not fit the model. {' '.join(str(error).split())}") from error
