"""Turn a request into a plan, in which every key that counts has its value.

``outline`` settles what it takes to load the networks, and ``Planner`` the rest. The task chooses
its own values. Only keys that are not set are filled, so a given value always wins, and a plan
resolves to itself. How each network is fed and read is found while it loads, in
``models/wrapping.py``, and the plan records that.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from deepinv.execution.precision import fastest_format
from deepinv.jobs.networks import keys_of
from deepinv.jobs.probes import Probes
from deepinv.jobs.settings import Settings
from deepinv.jobs.unused import unused_keys
from deepinv.models.fashion import TEST_IMAGES, student_name
from deepinv.models.image_model import ImageModel
from deepinv.options import AUTO, ROLES, NetworkOptions, validated
from deepinv.trees import Tree, leaves, nested, section_of


def _source_of(options: NetworkOptions, role: str) -> str:
    """Where a network comes from. A bundled one stands in for a model that is not named."""
    if options.source != AUTO:
        return options.source
    if options.factory:
        return "custom"
    if options.weights and options.weights.suffix.lower() == ".onnx":
        return "onnx"
    if role == "student":  # a task may bring one of its own
        return "fashion" if options.name or options.weights else AUTO
    return "fashion" if role == "model" else "none"


def _network_defaults(request: Settings, role: str) -> Tree:
    options = getattr(request, role)
    source = _source_of(options, role)
    is_pretrained = role != "student" and request.task.needs_pretrained_model
    defaults: Tree = {"source": source, "pretrained": is_pretrained}
    if source == "fashion" and role == "student":
        with keys_of(role):
            defaults["name"] = student_name(options.weights, trust=options.trust_pickle)
    elif source == "fashion":
        defaults["name"] = "teacher"
    return defaults


def outline(
    request: Settings, modules: Collection[str], device: torch.device, *, is_double: bool
) -> Settings:
    """``request`` with its precision, and the source of each network that is not in ``modules``."""
    if is_double:
        precision = "fp64"
    elif request.task.prefers_autocast():
        precision = fastest_format(device)
    else:
        precision = "fp32"
    networks = {role: _network_defaults(request, role) for role in ROLES if role not in modules}
    outlined = request.with_defaults(precision=precision, compile=False, **networks)
    if outlined.model.source == "fashion":
        return outlined.with_defaults(eval={"data": TEST_IMAGES})
    return outlined


def _input_and_output_keys(model: ImageModel, scale: int) -> Tree:
    """How ``model`` is fed and read, in the terms of its settings."""

    def as_given(values: torch.Tensor) -> list[float]:
        in_order = values.flatten().flip(0) if model.is_bgr else values.flatten()
        return [float(f"{scale * value:.6g}") for value in in_order.tolist()]

    return {
        "input_size": model.input_size,
        "mean": as_given(model.mean),
        "std": as_given(model.std),
        "scale": scale,
        "channel_order": "bgr" if model.is_bgr else "rgb",
        "output": AUTO if model.kind.also else model.kind.name,  # a name would settle the doubt
    }


def _without_unused_keys(plan: Settings, unused: Collection[str]) -> Settings:
    """``plan`` without its ``unused`` keys. All others are set, in case a default changes."""
    given, values = dict(leaves(plan.given())), {}
    for key, value in leaves(plan.model_dump(by_alias=True, warnings=False)):
        is_unresolved = value in (AUTO, []) and key not in given
        if not is_unresolved and section_of(key, unused) is None:
            values[key] = value
    tree = nested(values)
    # These are the user's own dicts, which may be empty and whose keys may be anything.
    for role in ROLES:
        if "options" in tree.get(role, ()):
            tree[role]["options"] = getattr(plan, role).options
    if "terms" in tree.get("synthesis", ()):
        for name, term in (plan.synthesis.terms.model_extra or {}).items():
            tree["synthesis"]["terms"][name] = term.given()
    return validated(Settings, tree)


class Planned(NamedTuple):
    """A ``plan``, and for each key or section that it leaves out, the setting that is the cause."""

    plan: Settings
    unused: dict[str, str]


@dataclass(frozen=True)
class Planner:
    """Plans jobs on the networks that ``probes`` measures. Every rank must make the same calls."""

    probes: Probes
    is_double: bool  # whether the caller's model is float64
    autocast_obstacle: str | None = None  # why precision=auto must not choose autocast

    def resolve(self, request: Settings) -> Planned:
        probes, networks = self.probes, self.probes.networks
        device = probes.context.world.device
        request = request.task.checked(request)
        if self.autocast_obstacle is not None:
            probes.note(f"The job runs in fp32, because {self.autocast_obstacle}")
            request = request.with_defaults(precision="fp32")
        plan = outline(request, networks.modules, device, is_double=self.is_double)
        readings = {
            role: _input_and_output_keys(network, getattr(plan, role).scale or 1)
            for role, network in networks.by_role.items()
        }
        plan = plan.with_defaults(hardware=probes.hardware(plan.hardware), **readings)
        plan = plan.task.planned(plan, probes)
        plan = plan.with_defaults(task={"stages": plan.task.stage_names()})
        unused = unused_keys(plan, networks.by_role, networks.modules)
        return Planned(_without_unused_keys(plan, unused), unused)
