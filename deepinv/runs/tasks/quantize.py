"""``task=quantize``: call ``deepinv.quantize``."""

from deepinv.errors import warn
from deepinv.execution.context import Context
from deepinv.jobs.quantization import quantize
from deepinv.reporting.output import JobOutput
from deepinv.runs.config import Config
from deepinv.runs.limits import check_checkpoint_size
from deepinv.runs.model_builders import build_disagreeing_student, build_prior, build_teacher
from deepinv.runs.task_run import TaskRun
from deepinv.runs.tasks.distill import pruning_ratio


def run(config: Config, context: Context, run: TaskRun) -> JobOutput:
    with context.world.sync_errors():
        model = build_teacher(config, context)
        student = build_disagreeing_student(config, model, context)
        prior = build_prior(config, model, context)
    check_checkpoint_size(config, model, context)
    ratio = pruning_ratio(config.student)
    if ratio and getattr(config.task, "recovery", None) is None:  # as version 0.2 ran it
        warn("student=pruned has no effect with task.recovery=null")
        ratio = None
    return quantize(
        model, ratio=ratio, prior=prior, disagreeing_student=student, **run.keywords()
    ).output
