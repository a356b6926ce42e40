"""Read the run folders of earlier releases as today's. No other module knows their formats."""

import hashlib
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepinv.distributed.group import even_batches
from deepinv.execution.rng import RngKey
from deepinv.execution.state import Blob, State
from deepinv.images.folders import to_uint8
from deepinv.jobs.probes import Probes
from deepinv.jobs.recipe_plan import model_factors, scaled
from deepinv.jobs.settings import Settings
from deepinv.options import AUTO, ROLES, Recipe, RoundOptions, recipes, validated
from deepinv.runs.config import Config
from deepinv.synthesis.pixels import colour_fields
from deepinv.trees import Key, Tree, leaves, merged, nested

UNKNOWN_CHECKSUM = -1  # of an image that an earlier release wrote
_ALL_REFITS = 10**6  # more than any pruning has

# Version 0.2 had no keys for these, and its saved state makes sense only with these values.
_TRAINING_OF_0_2 = {
    "optimizer": "adamw",
    "inherit": False,
    "feature_weight": 0.0,
    "head_start": 0.0,
}
_PIXELS_OF_0_2 = {"start": 0.0, "window": 2.5, "vary_small": False}


def _as_request(saved: Tree, plan: Settings, given: set[Key]) -> Tree:
    """Up to version 0.3, a folder held the request, with all of its recipe's values filled in.

    Those values are taken out again, so that today's plan adapts them to the model.
    """
    task, synthesis = dict(saved["task"]), {"source": "generator"} | saved["synthesis"]
    task.pop("features", None)
    synthesis.pop("large", None)
    if task["name"] == "distill":
        task = _TRAINING_OF_0_2 | task
    else:  # only a student has rounds
        synthesis = {k: v for k, v in synthesis.items() if k not in RoundOptions.model_fields}
    if task["name"] == "pretrain":
        saved = merged(saved, {"model": {"pretrained": False}})
    if task["name"] == "quantize" and task.get("recovery") is None:  # which did not prune
        saved = merged(saved, {"student": {"source": "none", "ratio": None}})
    if synthesis["source"] == "pixels":
        synthesis = _PIXELS_OF_0_2 | synthesis
    recipe = recipes().get(plan.synthesis.recipe, {})
    if synthesis["source"] == recipe.get("source"):
        usual = dict(leaves(recipe))
        chosen = {
            key: value
            for key, value in leaves(synthesis)
            if value != usual.get(key) or ("synthesis", *key) in given
        }
        synthesis = nested(chosen) | {"recipe": plan.synthesis.recipe}
    return saved | {"task": task, "synthesis": synthesis}


def _factors_of_0_4(synthesis: Tree, probes: Probes) -> dict[Key, float]:
    """Up to version 0.4, the optimiser multiplied some of the plan's values by these."""
    name = synthesis.get("recipe", synthesis.get("source"))
    if name not in recipes() or name == "drawn":
        return {}
    recipe = validated(Recipe, merged(recipes()[name], synthesis))
    return model_factors(recipe, probes) if recipe.is_optimised else {}


def _with_effective_values(saved: Tree, probes: Probes) -> Tree:
    """Settings of up to version 0.4, with the values that its optimiser really used."""
    task, synthesis = saved["task"], saved["synthesis"]
    is_plain_8_bit = (
        task["name"] == "quantize" and task["weight_bits"] == 8 and not task.get("ratio")
    )
    is_drawn = synthesis.get("source") == "drawn" and task["name"] in ("quantize", "calibrate")
    if is_drawn and not is_plain_8_bit:  # those jobs ignored task.steps
        task = task | {"steps": recipes()["drawn"]["steps"]}
    return saved | {
        "task": task,
        "synthesis": scaled(synthesis, _factors_of_0_4(synthesis, probes)),
    }


def networks_of_0_4(config: Config, saved: Tree) -> Tree:
    """The defaults of version 0.4 for networks, as far as the ``saved`` job began with them."""
    networks: Tree = {}
    for role in ROLES:
        network = saved.get(role) or {}
        if network.get("source") == "huggingface" and network.get("output") == "raw":
            networks[role] = {"output": "raw"}  # as a regressor was read
    student = config.student
    is_implied = config.task.name == "distill" and student.source == AUTO and not student.factory
    takes_bundled = student.source == "fashion" or is_implied
    earlier_default = {"source": "fashion", "name": "student"}
    if takes_bundled and earlier_default.items() <= saved.get("student", {}).items():
        networks["student"] = earlier_default
    return networks


def migrated_settings(saved: Tree, plan: Settings, given: set[Key], probes: Probes) -> Tree:
    """``saved`` as a request. ``plan`` and its ``given`` keys are those of the resuming command."""
    is_up_to_0_3, is_up_to_0_4 = "stages" not in saved["task"], "hardware" not in saved
    if is_up_to_0_3:
        saved = _as_request(saved, plan, given)
    if is_up_to_0_4 and "synthesis" in saved and "synthesis" in plan.model_fields_set:
        saved = _with_effective_values(saved, probes)
    # A job that began before preprocessing was checked goes on with its own.
    return merged({"model": {"check_preprocessing": False}}, saved)


def with_released_scaling(plan: Settings, saved: Settings, probes: Probes) -> Settings:
    """The ``plan`` of a command that an earlier release began, with the values it then meant."""
    if "synthesis" not in plan.model_fields_set:
        return plan
    typed, stored = plan.synthesis.given(), dict(leaves(saved.synthesis.given()))
    meant = leaves(scaled(typed, _factors_of_0_4(typed, probes)))
    # A scaled value counts only where it gives the saved one. Any other is a change.
    agreeing = {key: value for key, value in meant if value == stored.get(key)}
    return plan.with_values(synthesis=nested(agreeing))


def _separate_cuts(state: State) -> None:
    """Up to 0.3 a pruned student's state held its cut, and in 0.4 its first weights lay apart."""
    for name in [name for name in state if name.endswith("student") and "plan" in state[name]]:
        student, cut_name = state[name], name.removesuffix("student") + "cut"
        if "trainer" not in student:
            state[cut_name] = state.pop(name)
        elif plan := student.pop("plan"):
            trainer = student["trainer"]
            tensors = [weight["value"] for weight in trainer["descent"]["weights"]]
            state[cut_name] = {
                "plan": plan,
                "refitted": _ALL_REFITS,
                "tensors": tensors + trainer["buffers"],
            }
    first_weights = state.pop("refitted", {}).get("tensors")
    if first_weights is not None:
        state["cut"]["tensors"] = first_weights


def _colour_field(plan: Settings, group: int, count: int) -> Tensor:
    """That under the images of an unfinished group, as versions up to 0.4 drew it."""
    assert plan.model.input_size is not None
    channels, height, width = plan.model.input_size
    rng, images = RngKey(plan.seed).at("source", group, "field"), slice(0, count)
    white = rng.normal(images, (channels + 1, height, width))
    return plan.synthesis.start * colour_fields(white, rng, images)


def _unfinished_groups(old: State, plan: Settings) -> list[list[State]]:
    if old["unfinished"] is None:
        return [[]]
    number, count, steps = old["unfinished"]
    shards = old["source"].get("ranks", [{}])  # a generator's images have no state of their own
    if plan.synthesis.source == "pixels":
        sizes = [len(shard["weights"][0]["value"]) for shard in shards]
        fields: Any = [None] * len(shards)
        if plan.synthesis.start:
            fields = _colour_field(plan, number, count).split(sizes)
        shards = [shard | {"field": field} for shard, field in zip(shards, fields, strict=True)]
    return [[{"number": number, "steps": steps, "image_state": shard}] for shard in shards]


def _synthesis(old: State, finished: int, steps_reported: int, plan: Settings) -> State:
    """Up to version 0.4, all ranks split every group."""
    history = old["history"] or {}
    if "moments" in history:  # up to version 0.3, these counted values and not images
        moments = history["moments"].items()
        history = {"all": {layer: [old["made"], *values[1:]] for layer, values in moments}}
    source = old["source"] if plan.synthesis.source == "generator" else {}
    return {
        "finished": finished,
        "steps_reported": steps_reported,
        "unfinished": _unfinished_groups(old, plan),
        "optimizer": {"source": source, "history": history},
    }


def _migrate_inversion(state: State, plan: Settings) -> None:
    old, task = state["inversion"], plan.task.given()
    finished = old["batches"]
    state["inversion"] = {
        "synthesis": _synthesis(old["synthesis"], finished, state["reporter"]["done"], plan),
        "synthetic": old["ours"],
        "noise": old["noise"],
    }
    if task["name"] == "quantize":
        state["calibration images"] = {"blocks": old["kept"]}
    else:
        made = sum(map(len, even_batches(task["images"], task["batch_size"])[:finished]))
        state["images"] = {"file_checksums": torch.full([made], UNKNOWN_CHECKSUM)}


def _as_bytes(block: Blob) -> Tensor:
    """Up to version 0.4, the blocks of a pool held floats. They stay on the disk as they are."""
    images = block.read()
    return to_uint8(images) if images.is_floating_point() else images


def migrated_state(state: State, plan: Settings) -> State:
    """The parts of a checkpoint under today's names, and in today's form."""
    _separate_cuts(state)
    gallery = state.get("reporter", {}).get("gallery")
    if gallery:  # up to version 0.3, only the task tells whether its images can have been real
        gallery.setdefault("is_synthetic", plan.task.name in ("invert", "calibrate"))
    if "checksums" in state.get("images", ()):  # up to version 0.4, they were of whole batches
        del state["images"]
    if "kernels" in state:  # up to version 0.4, those steps were the job's
        state.setdefault("kernel steps", {"steps": state["reporter"]["done"]})
    if "batches" in state.get("inversion", ()):
        _migrate_inversion(state, plan)
    if "supply" in state:
        supply = state["supply"]
        if "rounds" in supply:
            supply["synthesis"] = _synthesis(supply["synthesis"], supply.pop("rounds"), 0, plan)
        blocks = supply["pool"]["batches"]
        supply["pool"]["batches"] = [
            Blob(block.name, partial(_as_bytes, block)) for block in blocks
        ]
    # Up to version 0.4, today's "noise quantizer-own-full" was "quantizer-noise-full".
    return {
        re.sub(r"^quantizer-(noise|pink|real)-", r"\1 quantizer-own-", name): part
        for name, part in state.items()
    }


def released_block_path(folder: Path, name: str) -> Path:
    """Where versions up to 0.3 kept a checkpoint's block."""
    return folder / f"block-{name}.safetensors"


def released_digest(tensors: Iterable[Tensor]) -> str:
    """The exact digest that version 0.2 kept of an input, under the part ``inputs``."""
    digest = hashlib.blake2b(digest_size=16)
    for tensor in tensors:
        # A new tensor, since one of a single value counts as contiguous whatever its stride.
        values = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()
