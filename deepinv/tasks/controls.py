"""The same compression from noise and from real images, and what each may be scored on."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from deepinv.config import Config, Distill, Quantize
from deepinv.data.idx import has_idx_files
from deepinv.data.images import Images, Subset
from deepinv.data.scoring import score
from deepinv.distributed.collectives import gather_objects
from deepinv.errors import JobError, warn
from deepinv.models.classifier import Classifier
from deepinv.runtime.context import Context
from deepinv.tasks.images import evaluation_images, read_images
from deepinv.tasks.supplies import NoiseSupply, StoredSupply, Supply


def _fingerprints(data: Images, context: Context) -> list[bytes]:
    own = range(len(data.labels))[context.group.shard(len(data.labels))]
    prints = []
    with context.world.together():
        for start in range(0, len(own), 256):
            for pixels in data.read(own[start : start + 256]):
                prints.append(hashlib.blake2b(pixels.numpy().tobytes(), digest_size=12).digest())
    return [one for rank in gather_objects(prints, context.group) for one in rank]


def _unseen(scored: Images, seen: Images, context: Context) -> Images:
    """``scored`` without the images in ``seen``, whatever their files are called."""
    known = set(_fingerprints(seen, context))
    prints = _fingerprints(scored, context)
    return Subset(scored, [index for index, one in enumerate(prints) if one not in known])


def _some(data: Images, most: int | None, context: Context) -> Images:
    if most is None or most >= len(data.labels):
        return data
    return Subset(data, context.draws.at("control").permutation(len(data.labels))[:most].tolist())


@dataclass(frozen=True)
class Controls:
    """``own`` replaces synthesis in a run that is itself a control. ``reruns`` come after it."""

    held_out: Images | None
    own: Supply | None
    reruns: dict[str, Supply]
    common: Images | None

    @classmethod
    def of(cls, config: Config, model: Classifier, context: Context) -> "Controls":
        """Every rank must call this, outside ``together``."""
        task = config.task
        assert isinstance(task, Distill | Quantize)
        if (task.control == "real" and not task.data) or (
            task.data and task.control != "real" and not config.controls
        ):
            raise JobError(
                f"task.control={task.control} with task.data={task.data or 'null'}: real training "
                "images are for controls=true or task.control=real, which needs them. To score "
                "on a folder, set eval.data"
            )
        if config.controls and task.control != "none":
            raise JobError(f"controls=true already includes task.control={task.control}")
        real = None
        with context.world.together():
            held_out = common = evaluation_images(config, model, context)
            if task.data is not None:
                real = read_images("task.data", task.data, "train", model, context, labelled=False)
            elif config.controls and config.eval.data and has_idx_files(config.eval.data, "train"):
                real = read_images("eval.data", config.eval.data, "train", model, context)
        if real is not None:
            real = _some(real, task.images, context)
        elif config.controls and held_out is not None and (half := len(held_out.labels) // 2):
            real = _some(held_out, min(half, task.images or half), context)
        if real is not None and held_out is not None:
            common = _unseen(held_out, real, context)
            if not len(common.labels):
                raise JobError(
                    "every image in eval.data is one that the real control would learn from. Give "
                    "other images as task.data, or drop it to let controls=true split eval.data"
                )
        supplies: dict[str, Supply] = {"noise": NoiseSupply(model, context)}
        with context.world.together():
            if real is not None:
                supplies["real"] = StoredSupply(real, model, context)
        if config.controls and held_out is None:
            warn("without eval.data, the controls are saved but cannot be scored")
        if task.control != "none":
            return cls(common, supplies[task.control], {}, common)
        return cls(held_out, None, supplies if config.controls else {}, common)

    def compare(
        self,
        ours: nn.Module,
        rerun: Callable[[str, Supply], nn.Module],
        config: Config,
        context: Context,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The summary's entry and the report's line. All three are scored on the same images."""
        if not self.reruns:
            return {}, {}
        models = {"synthetic": ours} | {k: rerun(k, supply) for k, supply in self.reruns.items()}
        scores = {
            k: score(v, self.common, context, config.eval.batch_size) for k, v in models.items()
        }
        entry = {
            k: {"accuracy": v.accuracy, "eval_images": v.eval_images} for k, v in scores.items()
        }
        line = "in controls/, and not scored for lack of eval.data"
        if self.common is not None:
            figures = ", ".join(f"{name} {one.accuracy:.2f}%" for name, one in scores.items())
            line = f"{figures}, on {len(self.common.labels):,} images that none has seen"
        return {"controls": entry}, {"controls": line}
