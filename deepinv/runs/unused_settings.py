"""Which settings a job uses, and a warning for those that were given to no effect."""

from collections.abc import Callable, Mapping
from typing import Any

from deepinv.options import Recipe
from deepinv.runs.config import Config

# Gives the setting that leaves a key without effect, if there is one.
Rule = Callable[[Config], str | None]

_COMPRESSIONS = ("distill", "quantize")
_SYNTHESES = (*_COMPRESSIONS, "invert", "calibrate")
_ROLES = ("model", "student", "verifier", "prior")
_OFF = ("null", "none", "false", "0", "0.0")  # a job that lacks a feature honours these


def _value(config: Config, key: str) -> Any:
    value: Any = config
    for part in key.split("."):
        value = getattr(value, part, None)
    return value


def _unless(key: str, is_needed: Callable[[Any], Any]) -> Rule:
    """A rule by which a setting is unused unless the value of ``key`` needs it."""

    def rule(config: Config) -> str | None:
        value = _value(config, key)
        name = key.removesuffix(".source") if key != "task.name" else "task"
        return None if is_needed(value) else f"{name}={'null' if value is None else value}"

    return rule


def _only(key: str, *values: Any) -> Rule:
    return _unless(key, values.__contains__)


def _tasks(*names: str) -> Rule:
    return _only("task.name", *names)


def _trains(*more: str) -> Rule:
    """Used where a student is trained, which ``task=quantize`` does after pruning."""
    return lambda c: _tasks("distill", *more, *["quantize"] * (c.student.source == "pruned"))(c)


def _student(config: Config) -> str | None:
    recipe, own = config.synthesis, config.student
    disagrees = isinstance(recipe, Recipe) and recipe.terms.disagreement.weight
    return _trains("ntk", *_SYNTHESES * bool(disagrees and (own.pretrained or own.weights)))(config)


def _eval_data(config: Config) -> str | None:
    if config.task.name in ("inspect", "ntk"):
        return _only("task.data", None)(config)
    return _tasks(*_COMPRESSIONS, "invert", "pretrain")(config)


def _of_network(role: str) -> dict[str, list[Rule]]:
    source, has_file = f"{role}.source", _unless(f"{role}.weights", bool)
    return {
        f"{role}.name": [_unless(source, lambda one: one not in ("custom", "onnx"))],
        f"{role}.factory": [_only(source, "custom")],
        f"{role}.options": [_unless(source, lambda one: one not in ("onnx", "pruned"))],
        f"{role}.weights_key": [has_file],
        f"{role}.trust_pickle": [has_file],
    }


_MAKES_IMAGES = [_tasks(*_SYNTHESES), _only("task.control", None, "none")]
_IS_SYNTHESISED = [*_MAKES_IMAGES, _unless("synthesis.source", lambda one: one != "folder")]
# A key is used if it passes the rules of itself and of each section above it.
RULES: dict[str, list[Rule]] = {
    **{key: rules for role in _ROLES for key, rules in _of_network(role).items()},
    **{key: [] for key in ("task", "model", "statistics", "eval", "wandb", "output_dir")},
    **{key: [] for key in ("seed", "precision", "log_every", "checkpoint_every")},
    "share_real_images": [],
    "student": [_student],
    "verifier": [_tasks("invert"), _unless("verifier.source", lambda one: one != "none")],
    "prior": [_tasks(*_SYNTHESES), _unless("prior.source", lambda one: one != "none")],
    "controls": [_tasks(*_COMPRESSIONS)],
    "compile": _IS_SYNTHESISED,
    "synthesis": _MAKES_IMAGES,
    "synthesis.every": [_only("task.images", None)],
    "statistics.targets": [_tasks(*_SYNTHESES, "inspect")],
    "statistics.divergence": [_tasks(*_SYNTHESES, "inspect")],
    "statistics.scope": _IS_SYNTHESISED,
    "statistics.carry": _IS_SYNTHESISED,
    "statistics.first_layer_weight": _IS_SYNTHESISED,
    "jvp": [_trains()],
    "jvp.weight": [_only("jvp.kind", "norm", "match")],
    "jvp.every": [_only("jvp.kind", "norm", "match")],
    "eval.data": [_eval_data],
    "eval.every": [_trains("pretrain")],
    "eval.batch_size": [_tasks(*_SYNTHESES, "pretrain")],
    "eval.holdout": [_tasks(*_COMPRESSIONS)],
    "eval.metric": [_tasks(*_COMPRESSIONS)],
    "task.effort": [lambda c: _only("task.images", "auto")(c) and _only("task.steps", "auto")(c)],
    "task.recovery": [_only("student.source", "pruned")],
    "task.head_start": [*_IS_SYNTHESISED, _only("task.images", None)],
    "task.inherit": [_unless("student.source", lambda one: one != "pruned")],
    "task.pool_size": [*_IS_SYNTHESISED, _only("task.images", None)],
}


def _obstacle(key: str, config: Config) -> str | None:
    parts = key.split(".")
    rules = (RULES.get(".".join(parts[:end]), []) for end in range(1, len(parts) + 1))
    return next(filter(None, (rule(config) for some in rules for rule in some)), None)


def is_used(key: str, config: Config) -> bool:
    return _obstacle(key, config) is None


def unused_settings(config: Config, given: Mapping[str, str]) -> list[str]:
    """Warnings about the ``given`` keys and values, from the command or an experiment file."""
    idle: dict[str, list[str]] = {}
    for key, value in given.items():
        if value.lower() not in _OFF and (obstacle := _obstacle(key, config)):
            idle.setdefault(obstacle, []).append(f"{key}={value}")
    return [f"{', '.join(words)}: not used with {obstacle}" for obstacle, words in idle.items()]
