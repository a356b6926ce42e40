"""Two additions to the inversion of a timm ViT against the default, at equal time.

    python benchmarks/compare_patch_recipes.py FOLDER TIMM_NAME verifier=... [overrides]

One rewards varied similarities between patches (after Li et al. 2022, PSAQ-ViT). The other drops
the patches that the class token ignores (after Hu et al. 2024, Sparse Model Inversion).
"""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from benchmarking import job, opened, seconds_per_step
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.images.loading import read_images
from deepinv.synthesis.loss_terms import Batch

TRIAL_STEPS, BINS, PAIRS_ACROSS = 16, 16, 49


class PatchSimilarity:
    """Minus the entropy of a soft histogram of the cosines between patches, after attention."""

    layers = ("blocks.*.attn",)

    def __call__(self, batch: Batch) -> Tensor:
        entropies = []
        for tokens in batch.features.values():
            some = F.normalize(tokens[:, 1 :: max(1, tokens.shape[1] // PAIRS_ACROSS)], dim=2)
            cosines = (some @ some.mT).flatten(1).float()
            distances = cosines[..., None] - torch.linspace(-1, 1, BINS, device=cosines.device)
            shares = (-((distances * BINS / 2) ** 2)).softmax(2).mean(1)
            entropies.append(-(shares * shares.clamp_min(1e-8).log()).sum(1))
        return -torch.stack(entropies).mean(0)


class KeepAttended(nn.Module):
    """A block that passes on the class token, and the half of the patches that it attends to."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        attention = self.block.attn
        with torch.no_grad():
            projected = attention.qkv(self.block.norm1(tokens))
            query, keys, _ = projected.unflatten(2, (3, attention.num_heads, -1)).unbind(2)
            scores = (attention.scale * (query[:, :1] * keys[:, 1:]).sum(3)).softmax(1).sum(2)
            kept = F.pad(scores.topk(scores.shape[1] // 2).indices + 1, (1, 0))
        return self.block(tokens).take_along_dim(kept[..., None], dim=1)


def sparse_vit(name: str) -> nn.Module:
    model: Any = timm.create_model(name, pretrained=True)
    model.blocks[2] = KeepAttended(model.blocks[2])
    return model


@torch.no_grad()
def judge(folder: Path) -> tuple[float, float]:
    """The verifier's accuracy, and its mean probability of the target class."""
    with opened(folder) as (_, networks, context):
        model = networks["model"]
        data = read_images("images", folder, "t10k", model, context)
        images = context.precision.from_uint8(data.read(range(len(data.labels))))
        verifier = networks.get("verifier", model)
        chances = verifier.eval()(images).softmax(1).cpu()
    right = (chances.argmax(1) == data.labels).float()
    return 100 * float(right.mean()), float(chances.gather(1, data.labels[:, None]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    folder, common = options.folder, ["task=invert", "log_every=1", *options.overrides]
    plain = ["model=timm", f"model.name={options.name}"]
    inputs = timm.get_pretrained_cfg(options.name)
    term = f"{{_target_: '{__file__}:PatchSimilarity', weight: 1.0}}"
    recipes = {
        "default": plain,
        "similarity": [*plain, f"+synthesis.terms.similarity={term}"],
        "dropping": [
            "model=custom",
            f"model.factory='{__file__}:sparse_vit'",
            f"+model.options.name={options.name}",
            *(f"model.{key}={list(getattr(inputs, key))}" for key in ("input_size", "mean", "std")),
        ],
    }
    costs = {
        name: seconds_per_step(
            job(folder / f"trial-{name}", *common, *own, f"task.steps={TRIAL_STEPS}")
        )
        for name, own in recipes.items()
    }
    runs = {"default": job(folder / "default", *common, *plain)}
    for name in ("similarity", "dropping"):
        steps = round(runs["default"]["steps"] * costs["default"] / costs[name])
        runs[name] = job(folder / name, *common, *recipes[name], f"task.steps={steps}")

    print("| recipe | steps | seconds | verifier | its probability of the class |")
    print("| --- " * 5 + "|")
    for name, run in runs.items():
        accuracy, chance = judge(folder / name)
        print(f"| {name} | {run['steps']} | {run['wall']:.0f} | {accuracy:.1f}% | {chance:.2f} |")


if __name__ == "__main__":
    main()
