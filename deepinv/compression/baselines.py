"""The same compression from noise and from real images, and what each may be scored on."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deepinv.compression.image_providers import (
    ImageProvider,
    NoiseProvider,
    PinkNoiseProvider,
    StoredProvider,
)
from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError, setting, warn
from deepinv.evaluation.fidelity import Comparison
from deepinv.execution.context import Context
from deepinv.images.datasets import Images, Subset
from deepinv.images.idx import has_idx_files
from deepinv.images.loading import read_eval_images, read_images
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.options import (
    CompressionOptions,
    EvalOptions,
    Settings,
)


def _fingerprints(data: Images, context: Context) -> list[bytes]:
    own = range(len(data.labels))[context.group.shard(len(data.labels))]
    prints = []
    with context.world.sync_errors():
        for start in range(0, len(own), 256):
            for pixels in data.read(own[start : start + 256]):
                prints.append(hashlib.blake2b(pixels.numpy().tobytes(), digest_size=12).digest())
    return [one for rank in all_gather_objects(prints, context.group) for one in rank]


def _unseen(scored: Images, seen: Images, context: Context) -> Images:
    """``scored`` without the images in ``seen``, whatever their files are called."""
    known = set(_fingerprints(seen, context))
    prints = _fingerprints(scored, context)
    return Subset(scored, [index for index, one in enumerate(prints) if one not in known])


def _without_own(
    scored: Images | None, own: Images, options: Settings, context: Context
) -> Images | None:
    name, data = setting("own_images"), setting("eval_data")
    if (control := options.task_as(CompressionOptions).control) != "none":
        raise UserError(f"{setting('control')}={control} uses no other images, so drop {name}")
    rest = None if scored is None else _unseen(scored, own, context)
    if scored is None or rest is None or len(rest.labels) == len(scored.labels):
        return scored
    shared = f"{len(scored.labels) - len(rest.labels)} image(s) in {data} are also in {name}"
    if options.eval.metric is not None or not len(rest.labels):  # a metric reads the whole folder
        raise UserError(f"{shared}, which must not be scored. Give other images as {data}")
    warn(f"{shared}, and are not scored")
    return rest


def _some(data: Images, most: int | None, context: Context) -> Images:
    if most is None or most >= len(data.labels):
        return data
    return Subset(data, context.rng.at("control").permutation(len(data.labels))[:most].tolist())


def _check(task: CompressionOptions, options: Settings) -> None:
    control, controls = setting("control"), f"{setting('controls')}=true"
    if (task.control == "real" and not task.data) or (
        task.data and task.control != "real" and not options.controls
    ):
        raise UserError(
            f"{control}={task.control} with {setting('data')}={task.data or 'null'}: real training "
            f"images are for {controls} or {control}=real, which needs them. To score on a folder, "
            f"set {setting('eval_data')}"
        )
    if options.controls and task.control != "none":
        raise UserError(f"{controls} already includes {control}={task.control}")


@dataclass(frozen=True)
class Baselines:
    """The images of a compression's controls, and the real images that score it.

    ``own`` replaces synthesis in a run that is itself a control, and ``reruns`` come after it.
    ``common`` is ``eval_images`` without any that a control learns from.
    """

    eval_images: Images | None = None
    own: ImageProvider | None = None
    reruns: dict[str, ImageProvider] = field(default_factory=dict)
    common: Images | None = None

    @classmethod
    def of(
        cls, model: ImageModel, options: Settings, context: Context, users: Images | None = None
    ) -> "Baselines":
        """Every rank must call this, outside ``sync_errors``. The ``users`` own are not scored."""
        task = options.task_as(CompressionOptions)
        most = count if isinstance(count := getattr(task, "images", None), int) else None
        _check(task, options)
        real, folder = None, options.eval.data
        with context.world.sync_errors():
            scored = common = read_eval_images(folder, model, context)
            if task.data is not None:
                real = read_images("data", task.data, "train", model, context, labelled=False)
            elif options.controls and folder and has_idx_files(folder, "train"):
                real = read_images("eval_data", folder, "train", model, context)
        if users is not None:
            scored = common = _without_own(scored, users, options, context)
        if real is not None:
            real = _some(real, most, context)
        elif options.controls and scored is not None and (half := len(scored.labels) // 2):
            real = _some(scored, min(half, most or half), context)
        if real is not None and scored is not None:
            common = _unseen(scored, real, context)
            if not len(common.labels):
                raise UserError(
                    f"every image in {setting('eval_data')} is one that the real control would "
                    f"learn from. Give other images as {setting('data')}, or drop it to let the "
                    f"controls split {setting('eval_data')}"
                )
        providers: dict[str, ImageProvider] = {
            "noise": NoiseProvider(model, context),
            "pink": PinkNoiseProvider(model, context),
        }
        with context.world.sync_errors():
            if real is not None:
                argument = "data" if task.data else "eval_data"
                providers["real"] = StoredProvider(real, model, context, argument)
        if options.controls and scored is None:
            warn(f"without {setting('eval_data')}, the controls are saved but cannot be scored")
        if task.control != "none":
            return cls(common, providers[task.control], {}, common)
        return cls(scored, None, providers if options.controls else {}, common)

    def compare(
        self,
        models: Mapping[str, ModelBase],
        reference: ImageModel,
        context: Context,
        options: EvalOptions,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The summary's entry and the report's line. All are scored on the same images."""
        if not self.reruns:
            return {}, {}
        if self.common is None:
            entry: dict[str, Any] = {name: {"accuracy": None, "eval_images": 0} for name in models}
            return {"controls": entry}, {
                "controls": f"in controls/, and not scored for lack of {setting('eval_data')}"
            }
        count, entries, texts = len(self.common.labels), {}, []
        comparison = Comparison(reference, self.common, context, options.batch_size)
        for name, model in models.items():
            real = comparison(model)
            entries[name] = {
                "accuracy": real.accuracy,
                "eval_images": count,
                "real_fidelity": real.fidelity.value,
            }
            texts.append(
                f"{name} fidelity {real.fidelity.value:.1f}"
                if real.accuracy is None
                else f"{name} {real.accuracy:.2f}%"
            )
        return {"controls": entries}, {
            "controls": f"{', '.join(texts)}, on {count:,} images that none has seen"
        }
