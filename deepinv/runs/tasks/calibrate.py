"""``task=calibrate``: write a calibration set for another quantization toolchain."""

from functools import partial
from typing import Any

import torch

from deepinv.callbacks.base import StepMetrics
from deepinv.compression.holdout import doubt_of
from deepinv.compression.image_providers import PinkNoiseProvider
from deepinv.distributed.group import even_batches
from deepinv.errors import warn
from deepinv.execution.context import Context
from deepinv.images.folders import write_array, write_list
from deepinv.images.loading import check_channels
from deepinv.jobs.providers import warn_of_pink_noise
from deepinv.reporting.output import JobOutput
from deepinv.reporting.report import Report, describe
from deepinv.runs.config import CalibrateConfig, Config
from deepinv.runs.image_writer import ImageWriter
from deepinv.runs.limits import check_checkpoint_size
from deepinv.runs.model_builders import build_guidance, build_teacher
from deepinv.runs.task_run import TaskRun
from deepinv.synthesis.inversion import Inversion


def run(config: Config, context: Context, run: TaskRun) -> JobOutput:
    task, world, folder = config.task, context.world, run.path / "images"
    assert isinstance(task, CalibrateConfig)
    with world.sync_errors():
        model = build_teacher(config, context)
        check_channels(model)
        guidance = build_guidance(config, model, context)
    check_checkpoint_size(config, model, context)

    inputs = {"model": model.tensors(), **guidance.inputs()}
    networks = {"model": model, "prior": guidance.prior, "student": guidance.student}
    own_layout = "nhwc" if getattr(model.network, "is_nhwc", False) else "nchw"
    layout = own_layout if task.layout == "auto" else task.layout
    results: dict[str, Any] = {"images": task.images, "layout": layout, "gap": None}
    lines, gaps, source = {}, None, guidance.source(model)
    if guidance.basis(model) is None:
        warn_of_pink_noise()
        noise = PinkNoiseProvider(model, context)
        with run.job(1, task.images, inputs, networks).running() as job:
            writer, rng = ImageWriter(folder, None, job), context.rng.at("pink")
            for span in even_batches(task.images, task.batch_size):
                images = noise.sample(rng, slice(span.start, span.stop))
                writer.write(span, images, torch.zeros(len(span)))
            job.callbacks.on_step(1, lambda _: StepMetrics({}))
    else:
        inversion = Inversion(model, task, config, context, guidance)
        with run.job(inversion.steps, inversion.batch_size, inputs, networks).running() as job:
            job.callbacks.on_message(describe(model, source))
            ImageWriter(folder, None, job).fill(inversion, task.images)
        if doubt := doubt_of(inversion, guidance.basis(model)):
            warn(f"{doubt}. Raise task.steps")
        made, control = inversion.synthetic.moments, inversion.noise.moments
        gaps = {"synthetic": made.gaps, "noise": control.gaps}
        results |= {"gap": made.gap, "gaps": made.gaps}
        results["controls"] = {"noise": {"gap": control.gap, "gaps": control.gaps}}
        lines["gap"] = f"{made.gap:.3f} (control: noise {control.gap:.3f})"
    lines["images"] = f"{task.images:,} from {source}, in images/ and listed in calibration.txt"
    lines["array"] = f"calibration.npy: float32, {layout}, normalised as the network takes it"
    writers = {
        "calibration.txt": partial(write_list, task.images),
        "calibration.npy": partial(write_array, folder, task.images, model, layout),
    }
    report = Report.of(job, config, model, results | {"image_source": source}, lines, gaps)
    return JobOutput(report, writers)
