"""Read the settings and the checkpoints of earlier releases as today's."""

from typing import Any

from deepinv.options import Key, Settings, Tree, leaves, merged, nested, recipes

# Version 0.2 had no keys for these, and its saved state makes sense only with these values.
_TRAINING = {"optimizer": "adamw", "inherit": False, "feature_weight": 0.0, "head_start": 0.0}
_PIXELS = {"start": 0.0, "window": 2.5, "vary_small": False}


def migrated_settings(saved: Tree, plan: Settings, given: set[Key]) -> Tree:
    """``saved`` as a request. ``plan`` and its ``given`` keys are those of the resuming command.

    Up to version 0.3, a folder held the request, with all of its recipe's values filled in. Those
    values are taken out again, so that today's plan adapts them to the model.
    """
    if "stages" in saved["task"]:
        return saved
    task, synthesis = dict(saved["task"]), {"source": "generator"} | saved["synthesis"]
    task.pop("features", None)
    synthesis.pop("large", None)
    task = _TRAINING | task if task["name"] == "distill" else task
    if task["name"] == "pretrain":
        saved = merged(saved, {"model": {"pretrained": False}})
    if task["name"] == "quantize" and task.get("recovery") is None:  # which did not prune
        saved = merged(saved, {"student": {"source": "none", "ratio": None}})
    synthesis = _PIXELS | synthesis if synthesis["source"] == "pixels" else synthesis
    recipe = recipes().get(plan.synthesis.recipe, {})
    if synthesis["source"] == recipe.get("source"):
        usual = dict(leaves(recipe))
        own = {
            k: v for k, v in leaves(synthesis) if v != usual.get(k) or ("synthesis", *k) in given
        }
        synthesis = nested(own) | {"recipe": plan.synthesis.recipe}
    return saved | {"task": task, "synthesis": synthesis}


def migrated_state(state: dict[str, Any]) -> dict[str, Any]:
    """Up to version 0.3, a pruned student's state held its cut too."""
    for name in [name for name in state if name.endswith("student") and "plan" in state[name]]:
        own, cut = state[name], name.removesuffix("student") + "cut"
        if "trainer" not in own:
            state[cut] = state.pop(name)
        elif plan := own.pop("plan"):
            state[cut] = {"plan": plan, "refitted": 10**6, "tensors": None}
    return state
