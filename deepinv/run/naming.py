"""The folder and the wandb group of a job, and the command that resumes it."""

import hashlib
import os
import re
import secrets
import shlex
import socket
import sys
from collections.abc import Sequence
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


def _override(folder: Path) -> str:
    if re.fullmatch(r"[A-Za-z0-9_./-]+", text := str(folder)):
        return f"output_dir={text}"
    return "output_dir='{}'".format(text.replace("'", r"\'").replace("${", r"\${"))


def resume_command(overrides: Sequence[str], folder: Path) -> str:
    program = ["-m", "deepinv"]
    if Path(sys.argv[0]).name not in ("__main__.py", "deepinv"):
        program = [sys.argv[0]]
    launcher = ["python"]
    if ranks := os.environ.get("LOCAL_WORLD_SIZE"):
        launcher = ["torchrun", f"--nproc_per_node={ranks}"]
    kept = [word for word in overrides if not re.match(r"\+*output_dir=", word)]
    return shlex.join([*launcher, *program, *kept, _override(folder.resolve())])
