"""``task=distill``: call ``deepinv.distill``, or with ``student=pruned`` ``deepinv.prune``."""

from deepinv.errors import UserError
from deepinv.execution.context import Context
from deepinv.jobs.distillation import distill, prune
from deepinv.reporting.output import JobOutput
from deepinv.runs.config import Config, StudentConfig
from deepinv.runs.limits import check_checkpoint_size
from deepinv.runs.model_builders import build_prior, build_student, build_teacher
from deepinv.runs.task_run import TaskRun


def pruning_ratio(own: StudentConfig) -> float | None:
    """The ratio of ``student=pruned``, or ``None`` for another student."""
    if own.source != "pruned":
        return None
    if own.ratio is None or own.name or own.factory or own.weights:
        raise UserError("student=pruned is cut from the model, and takes only a ratio")
    return own.ratio


def run(config: Config, context: Context, run: TaskRun) -> JobOutput:
    own, is_pruned = config.student, pruning_ratio(config.student) is not None
    if own.ratio and not is_pruned:
        raise UserError(f"student.ratio={own.ratio} is for student=pruned")
    if "onnx" in (own.source, config.model.source if is_pruned else None):
        raise UserError(
            "an ONNX file can be inverted, calibrated and quantized, but not pruned or trained"
        )
    with context.world.sync_errors():
        teacher = build_teacher(config, context)
        student = None if is_pruned else build_student(own, teacher, context)
        prior = build_prior(config, teacher, context)
    check_checkpoint_size(config, teacher, context)
    keywords = run.keywords({"student": student.tensors()} if student and own.weights else {})
    keywords["images"] = keywords["images"] or "online"
    if student is None:
        return prune(teacher, ratio=own.ratio, prior=prior, **keywords).output
    is_trained = bool(own.pretrained or own.weights)
    if is_trained or own.source != "custom":  # a factory may load weights by itself
        keywords["student_is_trained"] = is_trained
    return distill(teacher, student, prior=prior, **keywords).output
