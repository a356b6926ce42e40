"""Turn a request into a plan. The job's ``auto`` settings get their values here.

``outline`` settles what needs no model, such as which networks to load, and ``resolve`` the rest.
Both only fill keys that are not set, so a given value always wins, and a plan resolves to itself.
Keys that the job has no use for are left out of the plan. How each network is fed and read is found
while it loads, in ``models/wrapping.py``, and the plan records that.
"""

import math
from collections.abc import Collection
from typing import Any

import torch

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError, setting
from deepinv.execution.context import Context
from deepinv.execution.precision import fastest_format
from deepinv.jobs.networks import Networks
from deepinv.jobs.unused import unused_keys
from deepinv.models.fashion import TEST_IMAGES
from deepinv.models.image_model import ImageModel
from deepinv.options import (
    AUTO,
    ROLES,
    ROUNDS,
    CompressionOptions,
    DistillOptions,
    InversionOptions,
    QuantizeOptions,
    Settings,
    Tree,
    leaves,
    merged,
    nested,
    recipes,
    section_of,
    validated,
)
from deepinv.synthesis.builder import largest_micro_batch, schedule_of
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.image_source import freedom

_CIFAR_SIDE, _CIFAR_VALUES, _CIFAR_CLASSES = 32, 3 * 32 * 32, 10
_COMPILING_PAYS = 20_000  # steps for each image size
# Bytes of activations on a CPU. With the second, synthesis needs no more than a quantizer's fits.
_ACTIVATIONS, _ACTIVATIONS_TO_QUANTIZE = 6 * 10**9, 8 * 10**8
_LARGE_SIDE = 160
# What makes large images convince a second model, by whether the model has statistics. With them,
# a hard pull towards the class adds patterns that only this model believes. Without them it is all
# that there is, and such a model tends to be lost at less than two thirds of its size.
_LARGE_INVERSION: dict[bool, Tree] = {
    True: {
        "stages": [[0.43, 0.85], [0.64, 0.1], [1.0, 0.05]],
        "zoom": 0.35,
        "terms": {"class": {"weight": 0.6}, "total_variation": {"weight": 12.0}},
    },
    False: {
        "stages": [[0.64, 0.92], [1.0, 0.08]],
        "zoom": 0.4,
        "terms": {"class": {"margin": 30.0}},
    },
}


def _filled(settings: Settings, **values: Any) -> Settings:
    """``settings``, with ``values`` for the keys that are not set."""
    return validated(Settings, merged(values, settings.given()))


def _rounded(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


def _side(model: ImageModel) -> float:
    return math.sqrt(math.prod(model.input_size[1:]))


def _with_ratio(request: Settings) -> Settings:
    """``request``, in which ``student=pruned`` is spelled as a task and its ratio."""
    given, task = request.given(), request.task
    if request.student.source == "pruned" and isinstance(task, CompressionOptions):
        del given["student"]["source"]
        given["task"].setdefault("ratio", given["student"].pop("ratio", 0.3))
        given["task"]["name"] = "quantize" if task.name == "quantize" else "prune"
    elif task.name == "prune":
        given["task"].setdefault("ratio", 0.3)
    return validated(Settings, given)


def _source(request: Settings, role: str) -> Tree:
    """Where a network comes from. The bundled ones stand in for a model or student with none."""
    own, task = getattr(request, role), request.task.name
    source = own.source
    if source == AUTO and own.factory:
        source = "custom"
    elif source == AUTO and own.weights and own.weights.suffix.lower() == ".onnx":
        source = "onnx"
    elif source == AUTO:
        is_wanted = role == "student" and (task == "distill" or own.name or own.weights)
        source = "fashion" if role == "model" or is_wanted else "none"
    name = {"name": "student" if role == "student" else "teacher"} if source == "fashion" else {}
    return {"source": source, **name, "pretrained": role != "student" and task != "pretrain"}


def outline(
    request: Settings, modules: Collection[str], device: torch.device, *, is_double: bool
) -> Settings:
    """The stages, the precision, and the source of each network that is not among ``modules``."""
    request = _with_ratio(request)
    task, stages = request.task, list[str]([request.task.name])
    if isinstance(task, CompressionOptions):
        cut = ["prune", "distill"] if task.ratio else ["distill"] * (task.name == "distill")
        stages = ["images", *cut, *["quantize"] * (task.name == "quantize"), "judge", "export"]
    allows_half = getattr(task, "autocast", isinstance(task, InversionOptions))
    precision = "fp64" if is_double else fastest_format(device) if allows_half else "fp32"
    sources = {role: _source(request, role) for role in ROLES if role not in modules}
    plan = _filled(request, task={"stages": stages}, precision=precision, **sources)
    if plan.model.source == "fashion":
        plan = _filled(plan, eval={"data": TEST_IMAGES})
    if task.name in ("inspect", "ntk"):
        plan = _filled(plan, task={"data": plan.eval.data})
    if isinstance(task, InversionOptions) and plan.synthesis.source == AUTO:
        usual = "pruning" if plan.training else "pixels" if task.name == "invert" else "calibration"
        if plan.training or task.name != "quantize":  # which may draw its images, by their size
            plan = _filled(plan, synthesis={"recipe": usual})
    return plan


def _reading(model: ImageModel, scale: int | None) -> Tree:
    """How ``model`` is fed and read, in the terms of its settings."""
    step, scale = -1 if model.is_bgr else 1, scale or 1
    mean, std = (
        [float(f"{scale * value:.6g}") for value in one.flatten().tolist()[::step]]
        for one in (model.mean, model.std)
    )
    fed = {"input_size": model.input_size, "mean": mean, "std": std, "scale": scale}
    return fed | {"channel_order": "bgr" if model.is_bgr else "rgb", "output": model.kind.name}


def _training(plan: Settings, networks: Networks) -> tuple[Tree, int]:
    """How a student or a pruned model is trained, and on how many images.

    There is more to learn of larger images and of more classes. But after a cut, a large image
    gives each layer many rows to fit, so fewer are needed.
    """
    teacher, task = networks.model, plan.task_as(CompressionOptions)
    side = _side(teacher)
    variety = (max(len(teacher.classes), _CIFAR_CLASSES) / _CIFAR_CLASSES) ** 0.25
    detail = math.sqrt(math.prod(teacher.input_size) / _CIFAR_VALUES)
    deep = task.ratio / 0.3 if isinstance(task.ratio, float) else 1.0
    work = max(deep, 1.0) ** 2 * 500 if task.ratio else 5000 * min(detail, detail**2.7)
    images = 512 / 500 * work * variety * min(1.0, _CIFAR_SIDE / side) ** 0.5
    # Models of CIFAR's size and up are trained on crops. Smaller images are centred glyphs.
    is_photograph = side >= _CIFAR_SIDE
    return {
        "steps": _rounded(task.effort * work * variety, 50),
        "batch_size": _rounded((32 if task.ratio else 64) * min(1, 112.5 / side), 8),
        "lr": 0.001 if task.ratio or networks.has_student_learned else 0.02,
        "weight_decay": 0.0 if task.ratio else 0.05,
        "shift": 0.125 if is_photograph else 0.04,
        "backdrop": 0.4 if is_photograph else 0.0,
    }, _rounded(task.effort * images, 64)


def _draws(plan: Settings, model: ImageModel, guidance: Guidance) -> bool:
    """Whether drawn images are enough: for 8 bits, where synthesising large ones would be slow."""
    task = plan.task
    # These settings ask for a synthesis, since they mean nothing without one.
    given = task.model_fields_set & {"classes", "batch_size", "shift"} or plan.synthesis.given()
    given = given or plan.statistics.model_fields_set - {"targets"}
    return (
        isinstance(task, QuantizeOptions)
        and (task.weight_bits, task.ratio, task.control) == (8, None, "none")
        and _side(model) > 64
        and not (given or guidance.terms or guidance.prior is not None)
    )


def _task(plan: Settings, networks: Networks, basis: str | None) -> Tree:
    """The automatic keys of the task."""
    task, effort = plan.task, plan.task.effort

    def budget(images: int, steps: int) -> Tree:
        share = math.sqrt(effort)
        return {"images": _rounded(images * share, 1), "steps": _rounded(steps * share, 1)}

    if isinstance(task, DistillOptions):
        training, images = _training(plan, networks)
        inherit = networks.is_student_fresh
        return training | {"images": images if task.ratio else "online", "inherit": inherit}
    attempts = ["full", *["utmost"] * (getattr(task, "min_fidelity", None) is not None)]
    if isinstance(task, QuantizeOptions) and task.ratio:
        # Pruning needs more images than calibration does, and cheaper ones. They serve both.
        recovery = _training(plan, networks)[0] | {"flip": task.flip}
        recovery["shift"] = min(recovery["shift"], 0.125 if task.shift == AUTO else task.shift)
        fixed = {"batch_size": 64, "shift": 0.125, "attempts": attempts}
        return budget(512, 24) | fixed | {"recovery": recovery}
    if isinstance(task, QuantizeOptions):
        # 8-bit weights need little more than ranges. 4-bit ones are fitted to the images.
        usual = budget(128, 96) if task.weight_bits == 4 else budget(64, 32)
        if plan.synthesis.source == "drawn" and task.weight_bits == 8:
            usual, attempts = budget(32, 9 if basis else 1), ["light", "full", "utmost"]
        return usual | {"batch_size": 16, "shift": 0.1, "attempts": attempts}
    if task.name == "calibrate":
        layout = "nhwc" if getattr(networks.model.network, "is_nhwc", False) else "nchw"
        return budget(128, 32) | {"batch_size": 16, "shift": 0.1, "layout": layout}
    if task.name == "invert":
        with_statistics, without = (
            (250, 128) if _side(networks.model) >= _LARGE_SIDE else (190, 500)
        )
        steps = _rounded(effort * (with_statistics if basis == "statistics" else without), 1)
        return {"images": 32, "steps": steps, "batch_size": 32, "shift": 0.1}
    if task.name == "pretrain":
        steps = _rounded(effort * 3750, 50)
        return {"steps": steps, "batch_size": 128, "lr": 0.006, "weight_decay": 0.05, "shift": 0.04}
    return {}


def _recipe_name(plan: Settings, model: ImageModel) -> str:
    """Images below CIFAR's size are centred glyphs and icons, which no colour field resembles."""
    own = plan.synthesis
    if own.source in recipes() and recipes().get(own.recipe, {}).get("source") != own.source:
        return own.source
    if own.recipe != AUTO:
        return own.recipe
    if plan.task.name in ("prune", "quantize"):
        return "pruning" if plan.training else "calibration"
    is_asked_for = own.model_fields_set & {"width", "latent_lr", "meta_lr"}
    return "generator" if is_asked_for or _side(model) < _CIFAR_SIDE else "fields"


def _recipe(plan: Settings, model: ImageModel, basis: str | None) -> Tree:
    """The recipe's values, adapted to the model and to the size of its images."""
    name, size = _recipe_name(plan, model), model.input_size[1:]
    recipe: Tree = recipes()[name] | {"recipe": name}
    if name == "pixels" and basis != "statistics":  # calmer steps
        recipe |= {"momentum": 0.8, "final_lr": 0.1}
    if name == "pixels" and _side(model) >= _LARGE_SIDE:
        recipe = merged(recipe, _LARGE_INVERSION[basis == "statistics"])
        # A prior's statistics deserve their full weight, but those of bare pixels add clutter.
        recipe = merged(
            recipe, {"terms": {"statistics": {"weight": 8.0}}} if basis == "classes" else {}
        )
    if name in ("fields", "pruning") and _side(model) > 64:
        # Large images that are not distorted end up black and white.
        kept: Tree = {key: recipe[key] for key in ("recipe", *ROUNDS)}
        kept["terms"] = {"disagreement": recipe["terms"]["disagreement"]}
        recipe = merged(merged(recipe, recipes()["calibration"]), kept)
    if (recipe | plan.synthesis.given()).get("vary_small") and recipe["source"] == "pixels":
        # Small images that start alike and are pulled hard towards a class end as its prototype.
        amount = min(1.0, (1 - freedom(size)) / (1 - freedom((32, 32))))
        weight, margin = (recipe["terms"]["class"][key] for key in ("weight", "margin"))
        term = {"weight": weight * (1 - 0.45 * amount), "margin": margin * (1 - 0.63 * amount)}
        varied = {"start": max(recipe["start"], amount), "window": recipe["window"] * (1 - amount)}
        recipe = merged(recipe, varied | {"terms": {"class": term}})
    return recipe


def _compiles(plan: Settings, model: ImageModel, guidance: Guidance, context: Context) -> bool:
    """Counted in steps and not in seconds, so that a job runs the same code on every start."""
    task, recipe = plan.task, plan.synthesis
    # An added term may differentiate the logits, which a compiled graph does not allow.
    if not recipe.is_optimised or recipe.terms.model_extra or guidance.terms:
        return False
    if isinstance(task, DistillOptions):
        images = task.fixed_images
        rounds = images / recipe.batch_size if images else task.steps / recipe.every
        steps = recipe.steps * math.ceil(rounds)
    else:
        own = plan.task_as(InversionOptions)
        steps = own.steps * math.ceil(own.images / own.batch_size)
    sizes = set(schedule_of(recipe, model.input_size[1:]).sizes())
    return context.world.device.type == "cpu" and steps >= _COMPILING_PAYS * len(sizes)


def _with_images(
    plan: Settings, model: ImageModel, guidance: Guidance, context: Context, has_tensor: bool
) -> Settings:
    """``plan``, with the source of its images and all that the source needs."""
    task, basis = plan.task, guidance.basis(model)
    recipe = _recipe(plan, model, basis)
    plan = _filled(plan, synthesis=recipe)
    if has_tensor or (basis is None and plan.synthesis.is_optimised and task.name != "invert"):
        source = {"source": "tensor" if has_tensor else "drawn"}
        plan = validated(Settings, merged(plan.given(), {"synthesis": source}))
    for name, term in (plan.synthesis.terms.model_extra or {}).items():
        if plan.synthesis.is_optimised and AUTO in (term.weight, term.target):
            key = f"{setting('synthesis_terms')}.{name}"
            raise UserError(f"{name} is no built-in term, so it needs {key}._target_ and .weight")
    # Images that are held back for the verdict come in batches of 16.
    batch = task.batch_size if isinstance(task, InversionOptions) else recipe.get("batch_size", 16)
    if isinstance(task, DistillOptions) and plan.synthesis.batch_size != AUTO:
        batch = max(plan.synthesis.batch_size, 16)
    most = _ACTIVATIONS_TO_QUANTIZE if task.name == "quantize" else _ACTIVATIONS
    micro_batch = task.micro_batch or (  # type: ignore[union-attr]
        basis and largest_micro_batch(guidance.guided(model), batch, context, most)
    )
    # The ranks must split a batch alike, though their GPUs may differ in memory.
    sizes = all_gather_objects(micro_batch, context.world.host_group)
    micro_batch = min(filter(None, sizes), default=None)
    compile = _compiles(plan, model, guidance, context)
    return _filled(plan, task={"micro_batch": micro_batch}, compile=compile)


def resolve(
    outlined: Settings, networks: Networks, guidance: Guidance, context: Context, has_tensor: bool
) -> tuple[Settings, dict[str, str]]:
    """The plan, and for each key or section that it leaves out the setting that makes it idle."""
    model, name = networks.model, outlined.task.name
    if model.no_gradient and name in ("invert", "inspect", "ntk"):
        raise UserError(
            f"task={name} needs {model.name} in PyTorch, but {model.no_gradient}. The file can "
            "still be quantized"
        )
    if not has_tensor and _draws(outlined, model, guidance):
        outlined = _filled(outlined, synthesis={"source": "drawn"})
    readings = {
        role: _reading(one, getattr(outlined, role).scale) for role, one in networks.by_role.items()
    }
    plan = _filled(
        outlined,
        **readings,
        task=_task(outlined, networks, guidance.basis(model)),
        jvp={"kind": "norm" if outlined.task.name == "distill" else "none"},
        eval={"holdout": 32 if outlined.task.effort > 0.25 else 16},
    )
    if isinstance(plan.task, DistillOptions | InversionOptions):
        plan = _with_images(plan, model, guidance, context, has_tensor)
    unused = unused_keys(plan, networks.by_role)
    # Every key that is left gets set, so that the plan stands alone when the defaults change.
    values = leaves(plan.model_dump(by_alias=True, warnings=False))
    given, none = dict(leaves(plan.given())), (("task", "exclude"), list[str]())
    kept = {
        key: value
        for key, value in values
        if (value != AUTO or key in given) and not (section_of(key, unused) or (key, value) == none)
    }
    tree = nested(kept)
    for role in networks.by_role:  # these are the user's own dicts, whose keys may be anything
        if "options" in tree[role]:
            tree[role]["options"] = getattr(plan, role).options
    if "terms" in tree.get("synthesis", ()):  # and so are the arguments of an added term
        added = plan.synthesis.terms.model_extra or {}
        tree["synthesis"]["terms"] |= {name: term.given() for name, term in added.items()}
    return validated(Settings, tree), unused
