"""Which settings a job has no use for, and which contradict each other."""

from collections.abc import Collection
from typing import Any

from deepinv.errors import UserError, setting
from deepinv.options import (
    AUTO,
    ROLES,
    ROUNDS,
    CompressionOptions,
    DistillOptions,
    InversionOptions,
    Key,
    ModelOptions,
    NetworkOptions,
    QuantizeOptions,
    Recipe,
    Settings,
    leaves,
    recipes,
    section_of,
)

SECTIONS = ("synthesis", "statistics", "jvp", "eval")
_OFF: tuple[Any, ...] = (False, "none", [])  # a job that lacks a feature honours these


def keyword_of(key: Key) -> str:
    """The Python keyword for a key, followed by any place inside its value."""
    section, *rest = key
    if rest and section in ("task", "model"):
        return "class_names" if key[:2] == ("model", "classes") else ".".join(rest)
    return f"{section}_{'.'.join(rest)}" if rest and section in SECTIONS else ".".join(key)


def name_of(key: Key) -> str:
    """A key as the user would write it, on the command line or in Python."""
    keyword, dot, inner = keyword_of(key).partition(".")
    return ".".join(key) if key[0] in ROLES[1:] else setting(keyword) + dot + inner


def unused_keys(plan: Settings, roles: Collection[str]) -> dict[str, str]:
    """By key or section, the setting that leaves it without effect. ``roles`` were loaded."""
    task, recipe, unused = plan.task, plan.synthesis, dict[str, str]()

    def unless(is_used: Any, cause: str, value: Any, *keys: str) -> None:
        for key in () if is_used else keys:
            unused.setdefault(key, f"{name_of(tuple(cause.split('.')))}={value}")

    def only_if(is_used: Any, *keys: str) -> None:
        unless(is_used, "task", task.name, *keys)

    compresses, ratio = isinstance(task, CompressionOptions), getattr(task, "ratio", None)
    makes_images = isinstance(task, DistillOptions | InversionOptions)
    reads_data = task.name in ("inspect", "ntk")
    only_if(compresses, "controls", "eval.holdout", "eval.metric")
    only_if(makes_images, "synthesis", "prior", "compile", "statistics.scope", "statistics.carry")
    only_if(makes_images, "statistics.first_layer_weight")
    only_if(makes_images or task.name == "inspect", "statistics")
    only_if(isinstance(task, DistillOptions), *(f"synthesis.{key}" for key in ROUNDS))
    only_if(plan.training, "jvp")
    only_if(plan.training or task.name == "pretrain", "eval.every")
    only_if(task.name == "invert", "verifier")
    only_if(task.name != "calibrate", "eval.data")
    only_if(task.name != "prune", "task.inherit")
    only_if(task.name != "distill", "task.exclude")
    only_if(not reads_data, "eval.batch_size", "task.effort")
    if reads_data:
        unless(False, "task.data", getattr(task, "data", None), "eval.data")
    drift_keys = "task.window", "task.false_alarms", "task.shuffle"
    unless(getattr(task, "reference", None), "task.reference", "null", *drift_keys)
    unless(ratio, "task.ratio", "null", "task.recovery")
    unless(plan.jvp.kind != "none", "jvp.kind", "none", "jvp.weight", "jvp.every")

    for role in ROLES:
        own: NetworkOptions = getattr(plan, role)
        unless(role in roles or own.source != "none" or role == "student", role, "none", role)
        only_if(role in roles, role)
        source, built = own.source, [key for key in NetworkOptions.model_fields if key != "source"]
        if "source" not in own.model_fields_set:  # it was passed as a module
            keys = (f"{role}.{key}" for key in built if key not in ModelOptions.model_fields)
            unless(False, role, "a module", *keys)
        unless(source not in ("custom", "onnx"), role, source, f"{role}.name")
        unless(source == "custom", role, source, f"{role}.factory")
        unless(source not in ("onnx", "pruned"), role, source, f"{role}.options")
        unless(source == "onnx", role, source, f"{role}.inputs")
        fed = (f"{role}.{key}" for key in ModelOptions.model_fields)
        unless(source != "pruned", role, source, *fed)
        file = f"{role}.weights"
        unless(own.weights, file, "null", f"{file}_key", f"{role}.trust_pickle")

    optimising = ["compile", "task.head_start", "task.pool_size", "statistics.scope"]
    optimising += ["statistics.carry", "statistics.first_layer_weight"]
    control = getattr(task, "control", "none")
    unless(control == "none", "task.control", control, "synthesis", *optimising)
    unless(recipe.is_optimised, "synthesis", recipe.source, *optimising)
    known = recipes().get(recipe.source, {}).keys() | {"source"}
    known |= {"recipe"} if recipe.source in recipes() else set()
    foreign = (f"synthesis.{key}" for key in Recipe.model_fields if key not in known)
    unless(False, "synthesis", recipe.source, *foreign)
    only_if("student" in roles or isinstance(task, DistillOptions), "synthesis.terms.disagreement")
    if isinstance(task, DistillOptions) and task.fixed_images:
        keys_online = "synthesis.every", "task.head_start", "task.pool_size"
        unless(False, "task.images", task.images, *keys_online)
    return unused


def unused_warnings(request: Settings, plan: Settings, unused: dict[str, str]) -> list[str]:
    """One line for each reason, with the keys that were given to no effect."""
    idle: dict[str, list[str]] = {}
    task = plan.task
    is_counted = task.name != "invert" and isinstance(getattr(task, "images", None), int)
    scaled = {"steps", *["images"] * is_counted, *task.model_fields_set & {"recovery"}}
    if scaled <= request.task.model_fields_set and task.effort > 0.25:  # less holds fewer back
        unused = unused | {"task.effort": f"{setting('steps')}={task.given()['steps']}"}
    source, control = plan.synthesis.source, getattr(task, "control", "none")
    if request.synthesis.source not in (AUTO, source):
        unused = unused | {"synthesis.source": f"this model, whose images are {source}"}
    if isinstance(task, CompressionOptions) and (
        control != "none" or source in ("folder", "tensor")
    ):
        # The plan keeps these, since they size the controls, but no image is made by them.
        keys = ["classes", "steps", "batch_size"] * (task.name == "quantize")
        keys += ["images"] * (control != "real" and not plan.controls)
        cause = f"{setting('control')}={control}" if control != "none" else f"synthesis={source}"
        unused = {f"task.{key}": cause for key in keys} | unused
    is_pruned = request.student.source == "pruned" and plan.training is not None
    for key, value in leaves(request.given()):
        is_ratio = key in (("student", "source"), ("student", "ratio")) and is_pruned
        is_data = key == ("eval", "data") and value == getattr(plan.task, "data", None)
        if (section := section_of(key, unused)) and not (value in _OFF or is_ratio or is_data):
            shown = key[:1] if key[1:] in (("source",), ("recipe",)) else key
            text = str(value).lower() if isinstance(value, bool) else value
            idle.setdefault(unused[section], []).append(f"{name_of(shown)}={text}")
    return [f"{', '.join(words)}: not used with {cause}" for cause, words in idle.items()]


def check_request(request: Settings, has_tensor: bool) -> None:
    """Refuse settings that cannot be what the user meant."""
    task, student, recipe = request.task, request.student, request.synthesis
    if isinstance(task, CompressionOptions) and student.source == "pruned":
        if student.name or student.factory or student.weights:
            raise UserError("student=pruned is cut from the model, and takes only a ratio")
        if student.ratio and task.ratio not in (None, student.ratio):
            raise UserError(f"student.ratio={student.ratio} and task.ratio={task.ratio} differ")
    elif isinstance(task, DistillOptions) and student.ratio:
        raise UserError(f"student.ratio={student.ratio} is for student=pruned")
    elif isinstance(task, DistillOptions) and (task.ratio, task.images) == (AUTO, "online"):
        raise UserError(
            f"{setting('ratio')}=auto tries each cut on the same images, so {setting('images')} "
            "must be a number"
        )
    elif isinstance(task, DistillOptions) and task.ratio and task.name == "distill":
        raise UserError(f"{setting('ratio')}={task.ratio} is for pruning, and not for a student")
    for key in ROUNDS if isinstance(task, InversionOptions) else ():
        if key in recipe.model_fields_set:
            raise UserError(
                f"{setting(f'synthesis_{key}')}={getattr(recipe, key)} is for the rounds of a "
                f"distillation. This job has {setting('steps')} and {setting('batch_size')}"
            )
    if has_tensor and (
        "folder" in (recipe.recipe, recipe.source) or getattr(task, "control", "") != "none"
    ):
        raise UserError("images is a tensor, so neither a control nor a folder can replace it")
    if isinstance(task, QuantizeOptions) and task.weight_bits == 4 and (task.opset or 21) < 21:
        raise UserError(f"{setting('opset')}={task.opset} has no 4-bit type, which came with 21")
    if recipe.source == "tensor" and not has_tensor:
        raise UserError(f"{setting('synthesis_source')}=tensor needs a tensor as images, in Python")
