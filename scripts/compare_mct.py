"""Our calibration images against those of Sony's model-compression-toolkit, at equal time.

    python scripts/compare_mct.py FOLDER MCT_PYTHON TIMM_NAME PHOTOS [overrides]

Both sets go through our quantizer at W4A8. MCT_PYTHON is the interpreter of an environment with
model-compression-toolkit, torch and timm. Run nothing beside it.
"""

import argparse
import subprocess
from pathlib import Path

from benchmarking import job, opened
from safetensors import safe_open
from torch import Tensor

from deepinv.config import Quantize
from deepinv.data.scoring import score
from deepinv.runtime.draws import Draws
from deepinv.tasks.images import evaluation_images
from deepinv.tasks.quantize import Quantizer
from deepinv.tasks.supplies import Supply


class Unclipped(Supply):
    """MCT's images leave the range of a file, and are used as they are."""

    def __init__(self, images: Tensor) -> None:
        self._images = images

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        return self._images[draws.integers(shard, len(self._images))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("python", "name", "photos"):
        parser.add_argument(name)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    folder, file = options.folder / "ours", options.folder / "mct.safetensors"
    settings = ["task=quantize", "task.weight_bits=4", "model=timm", f"model.name={options.name}"]
    ours = job(folder, *settings, f"eval.data='{options.photos}'", *options.overrides)
    made = [row for row in ours["metrics"] if "loss" in row]
    steps = [0, *(row["step"] for row in made)]
    seconds = sum(
        (row["step"] - before) / row["throughput/steps_per_second"]
        for before, row in zip(steps, made, strict=False)
    )
    with opened(folder) as (config, model, context):
        assert isinstance(config.task, Quantize)
        arguments = [options.name, config.task.images, seconds, file]
        script = Path(__file__).with_name("mct_images.py")
        subprocess.run([options.python, script, *map(str, arguments)], check=True)
        with safe_open(file, "pt") as saved:
            images, theirs = saved.get_tensor("normalised"), saved.metadata()
        supply = Unclipped(context.precision.place(images) * model.std + model.mean)
        quantized, _ = Quantizer(model, config.task, context)(supply, options.folder)
        accuracy = score(quantized, evaluation_images(config, model, context), context, 50).accuracy
    print("| images | seconds | W4A8 |\n| --- | --- | --- |")
    print(f"| deepinv | {seconds:.0f} | {ours['accuracy']:.1f}% |")
    print(f"| MCT, {theirs['steps']} steps | {float(theirs['seconds']):.0f} | {accuracy:.1f}% |")


if __name__ == "__main__":
    main()
