"""``task=pretrain``: train a teacher on real, labelled images."""

from functools import partial

from deepinv.errors import UserError, oom_hint, setting
from deepinv.evaluation.accuracy import score
from deepinv.events.job import Job
from deepinv.images.datasets import fingerprint
from deepinv.images.loading import read_eval_images, read_images
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.models.weights.loading import save_weights
from deepinv.options import PretrainOptions
from deepinv.training.supervised import train_supervised


class Pretrain(Stage):
    """Trains the model itself."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        model, context = state.original, state.context
        self._task = task = state.plan.task_as(PretrainOptions)
        if not model.kind.is_classifier:
            raise UserError(
                f"task=pretrain trains classifiers, and the model's output is {model.kind.name}"
            )
        with context.world.sync_errors():
            self._data = read_images("data", task.data, "train", model, context)
            self._scored = read_eval_images(state.plan.eval.data, model, context)
        state.inputs["data"] = fingerprint(self._data)
        self.steps, self.batch_size = task.steps, task.batch_size

    def seconds(self) -> float:
        return 4.5 * self.steps * self.batch_size * self.state.forward_seconds()

    def run(self, job: Job) -> None:
        state, model = self.state, self.state.original
        evaluate = partial(score, model, self._scored, state.context, state.plan.eval.batch_size)
        with oom_hint(setting("batch_size")):
            result = train_supervised(model, self._data, self._task, job, evaluate)
        state.summary |= result._asdict()
        state.lines["model"], state.models[OWN] = str(result), model.eval()
        state.files["model.safetensors"] = partial(save_weights, model.network)
