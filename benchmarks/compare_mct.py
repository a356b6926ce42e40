"""Our calibration images against those of Sony's model-compression-toolkit, both at defaults.

    python benchmarks/compare_mct.py FOLDER MCT_PYTHON TIMM_NAME PHOTOS [overrides]

Both sets go through our quantizer at W4A8. MCT_PYTHON is the interpreter of an environment with
model-compression-toolkit, torch and timm. Run nothing beside it.
"""

import argparse
import subprocess
from pathlib import Path

from benchmarking import job, opened
from safetensors import safe_open

import deepinv
from deepinv.jobs.tasks.quantize import Quantize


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
    with opened(folder) as (config, networks, context):
        model = networks["model"]
        assert isinstance(config.task, Quantize)
        arguments = [options.name, config.task.images, file]
        script = Path(__file__).with_name("mct_images.py")
        subprocess.run([options.python, script, *map(str, arguments)], check=True)
        with safe_open(file, "pt") as saved:
            images, theirs = saved.get_tensor("normalised"), saved.metadata()
        images = (context.precision.place(images) * model.std + model.mean).clamp(0, 1)
        result = deepinv.quantize(model, weight_bits=4, images=images, eval_data=options.photos)
        accuracy = result.summary["accuracy"]
    print("| images | seconds | W4A8 |\n| --- | --- | --- |")
    print(f"| deepinv | {seconds:.0f} | {ours['accuracy']:.1f}% |")
    print(f"| MCT, {theirs['steps']} steps | {float(theirs['seconds']):.0f} | {accuracy:.1f}% |")


if __name__ == "__main__":
    main()
