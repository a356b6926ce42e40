"""``task=pretrain``: train a teacher on real, labelled images."""

from functools import partial

from deepinv.errors import UserError, oom_hint
from deepinv.evaluation.accuracy import score
from deepinv.execution.context import Context
from deepinv.images.datasets import fingerprint
from deepinv.images.loading import read_eval_images, read_images
from deepinv.models.weights.loading import save_weights
from deepinv.reporting.output import JobOutput
from deepinv.reporting.report import Report
from deepinv.runs.config import Config, PretrainConfig
from deepinv.runs.model_builders import build_model
from deepinv.runs.task_run import TaskRun
from deepinv.training.supervised import train_supervised


def run(config: Config, context: Context, run: TaskRun) -> JobOutput:
    task = config.task
    assert isinstance(task, PretrainConfig)
    with context.world.sync_errors():
        model = build_model(config.model.model_copy(update={"pretrained": False}), context)
        if not model.kind.is_classifier:
            raise UserError(
                f"task=pretrain trains classifiers, and the model's output is {model.kind.name}"
            )
        data = read_images("data", task.data, "train", model, context)
        scored = read_eval_images(config.eval.data, model, context)
    evaluate = partial(score, model, scored, context, config.eval.batch_size)
    inputs = {"data": fingerprint(data)} | (
        {"model": model.tensors()} if config.model.weights else {}
    )
    job = run.job(task.steps, task.batch_size, inputs, {"model": model})
    with job.running(), oom_hint("task.batch_size"):
        result = train_supervised(model, data, task, job, evaluate)
    report = Report.of(job, config, model, result._asdict(), {"model": str(result)})
    return JobOutput(report, {"model.safetensors": partial(save_weights, model.network)})
