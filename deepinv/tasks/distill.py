"""``task=distill``: train a student on images recovered from the teacher's statistics."""

from contextlib import closing
from functools import partial

from torch import Tensor

from deepinv.config import Config, Distill
from deepinv.data.scoring import score
from deepinv.distillation.objective import Objective
from deepinv.distillation.training import Trainer
from deepinv.errors import blaming
from deepinv.models.classifier import Classifier
from deepinv.models.export import export_program
from deepinv.models.weights import save_weights
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.modules import frozen
from deepinv.synthesis.augment import jitter
from deepinv.tasks.images import evaluation_images
from deepinv.tasks.models import build_model
from deepinv.tasks.supplies import Supply, SyntheticSupply, control_supply


def run(config: Config, context: Context) -> None:
    with context.world.together():
        teacher = build_model("model", config.model, context)
        student = build_model("student", config.student, context, teacher)
    distil(teacher, student, config, context)


def distil(teacher: Classifier, student: Classifier, config: Config, context: Context) -> None:
    """Train ``student`` and write the run folder. ``teacher`` is left as it was."""
    task = config.task
    assert isinstance(task, Distill)
    with context.world.together():
        held_out = evaluation_images(config, teacher, context)
        control = control_supply(task, teacher, context)
    evaluate = partial(score, data=held_out, context=context, batch_size=config.eval.batch_size)
    supply = control or SyntheticSupply(teacher, student, config, context)
    jvp = config.jvp
    objective = Objective(teacher, task.temperature, jvp.kind, jvp.weight, jvp.every)

    reporter = Reporter(config, context, task.steps, task.batch_size)
    with frozen(teacher), closing(supply), reporter:
        trainer = Trainer(
            student, context, steps=task.steps, lr=task.lr, weight_decay=task.weight_decay
        )
        terms: dict[str, Tensor] = {}
        for step in range(task.steps):
            supply.refill(step)
            images, tangent = _batch(supply, student, step, objective.uses_jvp(step), task, context)
            with context.precision.autocast():
                loss, latest = objective(
                    trainer.parallel, images, tangent, context.group.share(task.batch_size)
                )
            trainer.update(step, loss)
            terms |= latest
            if reporter.advance(step + 1):
                values: dict[str, Tensor | float] = {"loss": sum(terms.values())}
                values |= {f"loss/{name}": term for name, term in terms.items()}
                values |= supply.figures()
                gallery = None
                if reporter.evaluates(step + 1):
                    ours = evaluate(student)
                    values |= ours.figures()
                    gallery = supply.gallery() if context.world.is_main else None
                reporter.log(step + 1, values, gallery)
        with context.world.together():
            if context.world.is_main:
                save_weights(student.network, reporter.path / "student.safetensors")
                with blaming("student.safetensors is saved, but torch.export failed"):
                    export_program(student, reporter.path / "student.pt2")
        theirs = evaluate(teacher)
        results = {"teacher_accuracy": theirs.accuracy, "teacher_parameters": theirs.parameters}
        label = "" if control is None else f" (control: trained on {task.control} images)"
        reporter.finish(
            {**ours._asdict(), **results, "control": task.control},
            {"student": f"{ours}{label}", "teacher": str(theirs)},
        )


def _batch(
    supply: Supply,
    student: Classifier,
    step: int,
    with_tangent: bool,
    task: Distill,
    context: Context,
) -> tuple[Tensor, Tensor | None]:
    """This rank's shard of a step's images, and of its tangents."""
    draws, shard = context.begin("student", step), context.group.shard(task.batch_size)

    def view(name: str) -> Tensor:
        images = supply.sample(draws.at(name), shard)
        return jitter(images, draws.at(name), shard, shift=task.shift, flip=task.flip)

    images = view("first")
    if task.mix:
        amounts = task.mix * context.precision.place(draws.at("mix").uniform(shard))
        images = images.lerp(view("second"), amounts.view(-1, 1, 1, 1))
    if not with_tangent:
        return images, None
    # Unit variance after normalisation, so that one weight suits any input scale.
    noise = draws.at("tangent").normal(shard, student.input_size)
    return images, context.precision.place(noise) * student.std
