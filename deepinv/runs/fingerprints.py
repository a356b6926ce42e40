"""Short descriptions of a job's inputs, by which a later start tells that one has changed.

Floats are compared with a tolerance, since another device rounds them in another way.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import error_context
from deepinv.execution.context import Context
from deepinv.execution.precision import exact_fp32
from deepinv.files import checksum
from deepinv.images.folders import find_images
from deepinv.images.idx import has_idx_files
from deepinv.images.provenance import is_run
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen
from deepinv.modules.outputs import all_values
from deepinv.version import __version__

# By aspect, as JSON. An aspect that only one of two fingerprints has is not compared.
Fingerprint = dict[str, Any]

_CHUNK, _TOLERANCE = 2**14, 1e-5  # together they notice a change by 1 in a single byte
_OUTPUTS, _NUDGE = 2048, 1e-5


def _uniform(*shape: int) -> Tensor:
    """From NumPy's old generator, whose numbers are the same in every version."""
    return torch.from_numpy(np.random.RandomState(0).random_sample(shape))


def _projections(tensors: Iterable[Tensor]) -> list[list[float]]:
    """For each chunk of values, its product with a random vector, and its norm."""
    draws, rows = _uniform(_CHUNK) - 0.5, []
    weights = draws + draws.sign() / 2
    for tensor in tensors:
        flat = tensor.detach().cpu().flatten()
        for chunk in (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).split(
            _CHUNK
        ):
            values = chunk.double().nan_to_num(0.5, 2, -2)
            rows.append([float(values @ weights[: len(values)]), float(values.norm())])
    return rows


def of_tensors(tensors: Iterable[Tensor]) -> Fingerprint:
    return {"values": _projections(tensors)}


def _stock_layers(model: nn.Module) -> list[dict[str, str]]:
    """PyTorch's own layers with their settings, some of which act only in training."""
    return [
        {"type": type(layer).__name__}
        | {key: str(getattr(layer, key, "")) for key in getattr(layer, "__constants__", ())}
        for layer in model.modules()
        if type(layer).__module__.startswith("torch.nn.modules") and not list(layer.children())
    ]


def _probe(model: ImageModel, context: Context) -> dict[str, Any] | None:
    """Outputs for noise and for saturated blocks, and how far rounding could move them."""
    channels, height, width = model.input_size
    noise, device = _uniform(channels, height, width), context.world.device
    blocks = noise[:, torch.arange(height) * 4 // height][:, :, torch.arange(width) * 4 // width]
    images = torch.stack((noise, blocks.round()))
    with (
        torch.no_grad(),
        exact_fp32(),
        frozen(model),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        plain, nudged = (
            all_values(model(context.precision.place(x))).cpu().double().nan_to_num(0, 0, 0)
            for x in (images, images + _NUDGE * (noise.flip(1, 2) - 0.5))
        )
    if plain.shape != nudged.shape:
        return None
    kept = slice(None, None, len(plain) // _OUTPUTS + 1)
    slack = 1e-4 * plain[kept].norm() + 10 * (plain - nudged)[kept].norm()
    return {"values": plain[kept].tolist(), "slack": float(slack)}


def of_network(model: ImageModel, context: Context, *, is_fixed: bool) -> Fingerprint:
    """What a model's code does. Unless it ``is_fixed``, its weights are only a random start."""
    start = {} if is_fixed else {"start": _projections(model.tensors())}
    labels = [*model.classes, model.kind.name, model.framing.crop, model.framing.is_stretched]
    return start | {
        "version": __version__,
        "layers": _stock_layers(model),
        "labels": hashlib.blake2b(repr(labels).encode(), digest_size=8).hexdigest(),
        "probe": _probe(model, context),
    }


def _checksum_if_readable(path: Path, label: str) -> int:
    """What decodes the images refuses or skips a file that cannot be opened, and names it."""
    try:
        return checksum(path, label)
    except PermissionError:
        return 0


def of_folder(folder: Path, context: Context) -> Fingerprint:
    """Every image file's bytes and class folder. Every rank must call this, and reads a share."""
    with context.world.sync_errors(), error_context(f"cannot read {folder}"):
        if has_idx_files(folder):
            found = {"": sorted(x for x in folder.iterdir() if "ubyte" in x.name.lower())}
        else:
            found = find_images(folder / "images" if is_run(folder) else folder)
        files = [(name, path) for name in sorted(found) for path in found[name] if path.is_file()]
        own = files[context.group.shard(len(files))]
        with ThreadPoolExecutor(8) as threads:
            sums = list(threads.map(lambda file: _checksum_if_readable(file[1], file[0]), own))
    every = np.concatenate(all_gather_objects(np.array(sums, "<u4"), context.world.host_group))
    return {
        "count": len(files),
        "files": hashlib.blake2b(every.tobytes(), digest_size=16).hexdigest(),
    }


def of_code(function: Any) -> Fingerprint:
    """The source of a function or class, without its comments and layout, if it has any."""
    try:
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, TypeError, SyntaxError):
        return {}
    return {"code": hashlib.blake2b(source.encode(), digest_size=8).hexdigest()}


def _are_close(old: list[list[float]], new: list[list[float]]) -> bool:
    before, now = np.array(old).reshape(-1, 2), np.array(new).reshape(-1, 2)
    return len(old) == len(new) and bool((abs(before - now) <= _TOLERANCE * before[:, 1:]).all())


def _changed_layer(old: list[dict[str, str]], new: list[dict[str, str]]) -> str | None:
    for before, now in zip_longest(old, new, fillvalue={"type": "nothing"}):
        if before["type"] != now["type"]:
            return f"it has {now['type']} where it had {before['type']}"
        for key in sorted(before.keys() & now.keys() - {"inplace"}):
            if before[key] != now[key]:
                return f"a {now['type']} has {key}={now[key]} (was {before[key]})"
    return None


def _behaves_alike(old: dict[str, Any], new: dict[str, Any]) -> bool:
    before, now = np.array(old["values"]), np.array(new["values"])
    slack = max(old["slack"], new["slack"])
    return len(before) == len(now) and bool(np.linalg.norm(before - now) <= slack)


def change(old: Fingerprint, new: Fingerprint) -> str | None:
    """How an input differs from what it was, in words, if it does."""
    shared = {key for key in old.keys() & new.keys() if None not in (old[key], new[key])}
    if old.get("version") != new.get("version") and old.get("labels") != new.get("labels"):
        shared -= {"labels", "probe"}  # another version may read the same output as another kind
    if "count" in shared and old["count"] != new["count"]:
        return f"it has {new['count']:,} files, and had {old['count']:,}"
    if "files" in shared and old["files"] != new["files"]:
        return "some files have other contents or places"
    if "layers" in shared and (layer := _changed_layer(old["layers"], new["layers"])):
        return layer
    if "values" in shared and not _are_close(old["values"], new["values"]):
        return "it has other values"
    if "labels" in shared and old["labels"] != new["labels"]:
        return "it has other class names, another kind of output or another crop"
    if "code" in shared and old["code"] != new["code"]:
        return "its code is different"
    has_same_weights = "start" not in shared or _are_close(old["start"], new["start"])
    if "probe" in shared and has_same_weights and not _behaves_alike(old["probe"], new["probe"]):
        return "the same weights give other outputs, so its code is different"
    return None
