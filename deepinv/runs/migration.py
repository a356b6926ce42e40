"""Bring the settings that an earlier release wrote up to today's schema."""

from typing import Any

from deepinv.defaults import Settings, merged

# Each key that a release lacked, with the value that does what that release did. These are history
# and not defaults: they stay as they are when conf/ changes.
_NETWORK: Settings = {
    "crop": None,
    "resize": None,
    "channel_order": None,
    "scale": None,
    "output": "auto",
    "weights_key": None,
}
_ADDED: Settings = {
    "model": _NETWORK,
    "student": _NETWORK | {"ratio": None},
    "verifier": None,
    "prior": None,
    "eval": {"holdout": 0, "metric": None},
    "synthesis": {"source": "generator"},
    "statistics": {"first_layer_weight": 1.0, "targets": None, "carry": 0.0},
    "wandb": {"group": None, "artifacts": False},
    "checkpoint_every": 100,
    "controls": False,
    "share_real_images": False,
    "compile": "auto",
}
_ADDED_TO_TASKS: dict[str, Settings] = {
    "distill": {
        "micro_batch": None,
        "images": None,
        "feature_weight": 0.0,
        "min_fidelity": None,
        "optimizer": "adamw",
        "inherit": False,
        "colour": 0.0,
        "backdrop": 0.0,
        "head_start": 0.0,
        "autocast": False,
        "effort": 1.0,
    },
    "invert": {"effort": 1.0},
    "quantize": {"target": "generic", "min_fidelity": None, "recovery": None},
}
_ADDED_TERMS: Settings = {
    "statistics": {"layers": "sum"},
    "class": {"margin": 0.0},
    "disagreement": {"form": "kl", "temperature": 1.0},
    "total_variation": {"weight": 0.0, "form": "scale_free"},
    "image_norm": {"weight": 0.0, "form": "scale_free"},
    "jvp": {"weight": 0.0},
}
_ADDED_TO_RECIPES: dict[str, Settings] = {
    "generator": {"terms": _ADDED_TERMS, "meta_lr": 0.0},
    "pixels": {
        "terms": _ADDED_TERMS,
        "final_lr": 0.1,
        "momentum": 0.8,
        "start": 0.0,
        "window": 2.5,
        "vary_small": False,
        "large": None,
    },
    "plain_pixels": {"terms": _ADDED_TERMS},
}


def migrate(settings: Any) -> Any:
    """``settings`` with the keys that were added since. What is malformed is left to the schema."""
    if not isinstance(settings, dict):
        return settings
    settings = merged(_ADDED, settings)
    for role in ("verifier", "prior"):
        if isinstance(settings[role], dict):
            settings[role] = merged(_NETWORK, settings[role])
    for section, key, added in (
        ("task", "name", _ADDED_TO_TASKS),
        ("synthesis", "source", _ADDED_TO_RECIPES),
    ):
        if isinstance(own := settings.get(section), dict):
            settings[section] = merged(added.get(str(own.get(key)), {}), own)
    if isinstance(task := settings.get("task"), dict):
        task.pop("features", None)  # a pruning now always matches its last feature maps
    return settings
