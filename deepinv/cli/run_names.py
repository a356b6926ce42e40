"""Names for a job's folder and for a sweep's wandb group."""

import hashlib
import os
import secrets
import socket
from datetime import datetime
from pathlib import Path


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=4).hexdigest()


def launch_name() -> str:
    """A new name for each launch, which torchrun's restarts of it find again under ``outputs/``.

    torchrun's run id can be "none", but it makes a temporary folder for each launch.
    """
    logs, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
    token = _digest(socket.gethostname() + logs) if found else secrets.token_hex(4)
    for path in Path("outputs").glob(f"*_{token}*"):
        return path.name.partition(token)[0] + token
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{token}"


def sweep_name(output_dir: str) -> str:
    """The wandb group of a sweep into ``output_dir``, the same on every start."""
    return f"{Path(output_dir).name}_{_digest(str(Path(output_dir).resolve()))}"
