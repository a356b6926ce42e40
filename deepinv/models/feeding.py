"""How a model is fed, as files of statistics record it, and the refusal of other files."""

from deepinv.errors import UserError, setting
from deepinv.models.image_model import ImageModel
from deepinv.statistics.origin import Origin, Preprocessing


def preprocessing_of(model: ImageModel) -> Preprocessing:
    """``mean`` and ``std`` are of RGB images in [0, 1], whatever the network takes."""
    return {
        "input_size": list(model.input_size),
        "mean": [float(f"{value:.6g}") for value in model.mean.flatten().tolist()],
        "std": [float(f"{value:.6g}") for value in model.std.flatten().tolist()],
        "channel_order": "bgr" if model.is_bgr else "rgb",
        "crop": model.framing.crop,
        "resize": "stretch" if model.framing.is_stretched else "crop",
    }


def check_origin(origin: Origin, model: ImageModel) -> None:
    """Refuse what was measured with other weights or other preprocessing than ``model`` has."""
    if origin == Origin():
        return
    difference = origin.difference(Origin.of(model.network, preprocessing_of(model)))
    if difference is not None:
        raise UserError(
            f"it was measured with {difference}. Measure it again, or set "
            f"{setting('statistics_any_model')} to true to use it all the same"
        )
