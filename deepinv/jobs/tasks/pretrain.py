"""``task=pretrain``: train a teacher on real, labelled images."""

from functools import partial
from pathlib import Path

from deepinv.errors import UserError, oom_hint, setting
from deepinv.evaluation.accuracy import Score, score
from deepinv.execution.progress import Metrics
from deepinv.images.datasets import fingerprint
from deepinv.images.gallery import Gallery
from deepinv.images.loading import read_eval_images, read_images
from deepinv.jobs import timing, training_plan
from deepinv.jobs.job import Job
from deepinv.jobs.networks import Networks
from deepinv.jobs.probes import Probes
from deepinv.jobs.settings import Settings, Task, onnx_refusal
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.models.weights.loading import save_weights
from deepinv.modules.copies import faithful_copy
from deepinv.options import Location, TrainingOptions
from deepinv.training.local_batchnorm import check_local_batch
from deepinv.training.supervised import train_supervised

_GALLERY_CANDIDATES = 128  # training images, as many as could fill a gallery
_STEPS = 3750  # at an effort of 1: eight epochs of Fashion-MNIST on a CPU
_CPU_BATCH_SIZE = 128
_CPU_LR = 0.006


class Pretrain(TrainingOptions, Task):
    """Supervised training, by default from random weights."""

    data: Location = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist

    shared_keys = ("eval.data", "eval.every", "eval.batch_size", "hardware")
    needs_pretrained_model = False

    def load_networks(self, outline: Settings, networks: Networks) -> None:
        if outline.model.source == "onnx":
            raise onnx_refusal("pruned or trained")
        networks.load_model(will_train=True)

    def planned(self, outline: Settings, probes: Probes) -> Settings:
        model = probes.model
        if outline.hardware.gpus:
            batches = training_plan.batch_size_and_lr(
                outline, probes, model, self, batch_size=_CPU_BATCH_SIZE, lr=_CPU_LR
            )
        else:
            batches = {"batch_size": _CPU_BATCH_SIZE, "lr": _CPU_LR}
        usual = {
            **batches,
            "steps": training_plan.round_to_multiple(self.effort * _STEPS, 50),
            "sync_batchnorm": training_plan.syncs_batchnorm(outline, model, batches["batch_size"]),
            "weight_decay": 0.05,
            "shift": 0.04,
            "flip": True,  # an untrained model cannot be asked whether mirroring is harmless
        }
        return outline.with_defaults(task=usual)

    def stage_classes(self) -> dict[str, type[Stage]]:
        return {"pretrain": PretrainStage}

    def effort_keys(self) -> set[str]:
        return {"steps"}


class PretrainStage(Stage):
    """Trains the model itself."""

    task: Pretrain

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        model, context, folder = setup.original, self.context, self.task.data
        if not model.kind.is_classifier:
            raise UserError(
                f"task=pretrain trains classifiers, and the model's output is {model.kind.name}"
            )
        check_local_batch(self.task, context.group)
        with context.world.sync_errors():
            self._data = read_images("data", folder, "train", model, context)
            self._eval_images = read_eval_images(self.plan.eval.data, model, context)
        self.inputs = {"data": fingerprint(self._data)}
        self.folders = {"task.data": folder}
        self.steps = self.task.steps
        self.image_source = str(folder)

    def seconds(self) -> float:
        model, context = faithful_copy(self.setup.original), timing.alone(self.context)
        on_each_rank = self.task.batch_size / self.context.group.size
        count = timing.images_to_time(round(on_each_rank), model, context)
        brief = self.task.model_copy(update={"steps": 3, "batch_size": count})
        seconds = timing.step_seconds(
            partial(train_supervised, model, self._data, brief, context), context
        )
        return self.steps * min(seconds) * on_each_rank / count

    def _score(self) -> Score:
        return score(
            self.setup.original, self._eval_images, self.context, self.plan.eval.batch_size
        )

    def _gallery(self) -> Gallery:
        order = self.context.rng.at("shown").permutation(len(self._data.labels))
        chosen = order[:_GALLERY_CANDIDATES].tolist()
        gallery = Gallery(self.setup.original.classes, caption="real: ")
        gallery.add(self._data.read(chosen), self._data.labels[chosen])
        return gallery

    def run(self, job: Job) -> StageResult:
        model = self.setup.original

        def evaluation() -> Metrics:
            return self._score().metrics() if job.is_evaluated() else {}

        if not job.record.resumed:
            with self.context.world.sync_errors():
                job.show(self._gallery())
        with oom_hint(setting("batch_size")):
            train_supervised(model, self._data, self.task, self.context, job, evaluation)
        result = self._score()
        self.state.models["module"] = model.eval()
        return StageResult(
            summary=result._asdict(),
            lines={"model": str(result)},
            files={"model.safetensors": partial(save_weights, model.network)},
        )
