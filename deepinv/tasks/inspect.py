"""``task=inspect``: how far a folder of images is from the model's statistics, layer by layer."""

import math

import torch

from deepinv.config import Config, Inspect
from deepinv.data.images import fingerprint, read_batch
from deepinv.errors import JobError, sized_by
from deepinv.models.moments import save_moments
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.signals import signals
from deepinv.tasks.images import evaluation_folder, noise_images, read_images
from deepinv.tasks.measuring import Assessment
from deepinv.tasks.models import build_model, inputs_of, statistics_targets
from deepinv.tasks.supplies import seen_gallery


def run(config: Config, context: Context) -> None:
    task, world, group = config.task, context.world, context.group
    assert isinstance(task, Inspect)
    folder = task.data or evaluation_folder(config)
    if folder is None:
        raise JobError("task=inspect needs a folder of images as task.data")
    with world.together():
        model = build_model("model", config.model, context).eval()
        targets = statistics_targets(config, model)
        key = "task.data" if task.data else "eval.data"
        data = read_images(key, folder, "t10k", model, context, labelled=False, streamed=True)
        count = len(data.labels)
        gallery = seen_gallery(data, model, context.precision.from_bytes)
    each = math.ceil(task.batch_size / group.size)
    each = min(each, task.micro_batch or each)
    ours, noise = (
        Assessment(
            model, None, targets, context, most=each, divergence=config.statistics.divergence
        )
        for _ in range(2)
    )
    shard = group.shard(task.batch_size)
    images = noise_images(model, context.draws.at("noise"), shard, context)
    noise.add(images, torch.full([len(images)], -1))

    steps = math.ceil(count / task.batch_size)
    inputs = inputs_of(config, model=model) | {key: fingerprint(data)}
    with Reporter(config, context, steps, count / steps, inputs) as reporter:
        reporter.keeper.track("assessment", ours)
        with signals.deferred(), sized_by("task.micro_batch"):
            for step in range(reporter.done + 1, steps + 1):
                ours.add(*read_batch(data, (step - 1) * task.batch_size, task.batch_size, context))
                if reporter.advance(step):
                    gaps = ours.tally.gaps
                    values = dict.fromkeys(("loss", "loss/statistics"), sum(gaps.values()))
                    values |= {f"gap/{name}": gap for name, gap in gaps.items()}
                    reporter.log(step, values, gallery if step == steps else None)
                reporter.keeper.point(step, force=step == steps)
        tally = ours.tally
        if world.is_main:
            save_moments(tally.moments, reporter.path)
        control = {"gap": noise.tally.gap, "gaps": noise.tally.gaps}
        first, *_ = tally.gaps
        widest = sorted(tally.gaps, key=tally.gaps.__getitem__, reverse=True)[:3]
        reporter.finish(
            {"images": count, "gap": tally.gap, "gaps": tally.gaps, "controls": {"noise": control}},
            {
                "images": f"{count:,} in {folder}",
                "gap": f"{tally.gap:.3f} on average (control: noise {noise.tally.gap:.3f})",
                "first": f"{first} {tally.gaps[first]:.3f}",
                "widest": ", ".join(f"{name} {tally.gaps[name]:.3f}" for name in widest),
            },
            {"images": tally.gaps, "noise": noise.tally.gaps},
        )
