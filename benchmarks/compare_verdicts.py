"""The verdict without data, against what models really lose. Some are spoiled on purpose.

    python benchmarks/compare_verdicts.py RUN [--bits 8 6 4] [--ratios 0.1 0.5]

RUN is a finished task=quantize of a classifier with labelled eval.data, and still has its
checkpoint, which holds the held-back images. ``--bits`` rounds the weights to the nearest value,
and ``--ratios`` prunes on the run's own images, with 30 steps of recovery.
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path

import torch
from benchmarking import opened
from safetensors.torch import load_file
from torch import Tensor, nn

import deepinv
from deepinv.evaluation.fidelity import estimate_fidelity, measure_agreement
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.images.datasets import batches
from deepinv.images.loading import read_eval_images
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.export import OnnxModule
from deepinv.options import QuantizeOptions


def saved_images(folder: Path, name: str) -> Tensor:
    paths = sorted(folder.glob(f"checkpoint/block-{name}-*"))
    return torch.cat([load_file(path)["values"] for path in paths])


@torch.no_grad()
def rounded(model: ImageModel, bits: int) -> nn.Module:
    twin = copy.deepcopy(model)
    for weight in (one for one in twin.parameters() if one.ndim > 1):
        rows = weight.view(len(weight), -1)
        step = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
        rows.copy_((rows / step).round() * step)
    return twin


def variants(model: ImageModel, options: argparse.Namespace) -> Iterator[tuple[str, nn.Module]]:
    for path in sorted(options.run.rglob("model.onnx")):
        yield str(path.relative_to(options.run)), OnnxModule(path.read_bytes())
    for bits in options.bits:
        yield f"weights rounded to {bits} bits", rounded(model, bits)
    for ratio in options.ratios:
        images = saved_images(options.run, "images") / 255
        result = deepinv.prune(model, ratio=ratio, images=images, steps=30, lr=1e-4, eval_holdout=0)
        yield f"pruned by {ratio:.0%}", result.model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--bits", type=int, nargs="*", default=[])
    parser.add_argument("--ratios", type=float, nargs="*", default=[])
    options = parser.parse_args()
    print("| model | points lost | real fidelity | estimated fidelity | verdict without data |")
    print("| --- " * 5 + "|")
    with opened(options.run) as (config, networks, context):
        model = networks["model"]
        assert isinstance(config.task, QuantizeOptions)
        real = read_eval_images(config.eval.data, model, context)
        assert real is not None
        holdout = saved_images(options.run, "holdout")
        for name, variant in variants(model, options):
            fidelity = estimate_fidelity(
                variant, model, holdout, context, flip=config.task.flip, batch_size=16
            )
            verdict = decide(
                Evidence(fidelity, None, None, None),
                tolerance=3.0,
                passing_fidelity=model.kind.passing_fidelity,
                min_fidelity=config.task.min_fidelity,
            )
            truth = measure_agreement(variant, model, batches(real, 50, context), context)
            assert truth.accuracy is not None and truth.reference_accuracy is not None
            print(
                f"| {name} | {truth.reference_accuracy - truth.accuracy:.1f} | "
                f"{truth.fidelity:.1f} | {fidelity:.1f} | "
                f"{'pass' if verdict.passed else 'fail'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
