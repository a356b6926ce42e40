"""Jobs read logits, and users get back what the original returned."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from deepinv.compression.distillation.loss import DistillationLoss
from deepinv.distributed.group import Group
from deepinv.models.outputs.reading import Outputs
from deepinv.models.outputs.structure import named_tensors, plain_tree
from deepinv.models.wrapping import trainee
from tests import kinds
from tests.kinds import Ending, wrapped
from tests.reference import close, gradients, randn

X = torch.rand(5, 3, 8, 12, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "logits other")


@dataclass(slots=True)
class Answer:
    logits: torch.Tensor
    note: str = "fine"


SINGLE = {
    "logits": lambda a, b: a,
    "softmax": lambda a, b: a.softmax(1),
    "log_softmax": lambda a, b: a.log_softmax(1),
    "map": lambda a, b: a[..., None, None].softmax(1),
    "dict": lambda a, b: {"logits": a.softmax(1), "loss": None},
    "dataclass": lambda a, b: Answer(a),
    "sigmoid": lambda a, b: a.sigmoid(),
}
DOUBLE = {
    "tuple": lambda a, b: (a, None, b),
    "list": lambda a, b: [a.softmax(1), b.softmax(1)],
    "namedtuple": lambda a, b: Pair(a.log_softmax(1), b.log_softmax(1)),
    "object": lambda a, b: SimpleNamespace(extra={"b": b}, logits=a.softmax(1)),
}


def chances(output):
    """Those of each head, whatever it ends in."""
    tensors = sorted(named_tensors(output).values(), key=lambda x: -x.shape[1])
    return [x if x.min() >= 0 and x.max() <= 1 else x.softmax(1) for x in tensors]


@pytest.mark.parametrize("forms", [SINGLE, DOUBLE])
def test_a_student_answers_as_its_teacher_however_each_ends(forms):
    """Both have the same weights. Logits may differ by a shift, which a softmax removes."""
    for name, end in forms.items():
        teacher, expected = wrapped(Ending(end)), Ending(end)((X - 0.5) / 0.25)
        close(named_tensors(teacher.for_user()(X)), named_tensors(expected), 0)
        for other, own_end in forms.items():
            if name == "sigmoid" and other not in ("logits", "dataclass", "sigmoid"):
                continue  # their logits are shifted, until training mends that
            student = trainee(wrapped(Ending(own_end)), teacher)
            found = student.for_user()(X)
            assert type(found) is type(expected)
            assert list(named_tensors(found)) == list(named_tensors(expected))
            close(chances(found), chances(expected), 1e-5)
            if name == "log_softmax":
                close(found, expected, 1e-5)
            both = (one.with_all_outputs()(X) for one in (student, teacher))
            assert student.outputs.loss(*both, 2.0).abs().max() < 1e-4


def test_a_raw_student_is_paired_by_name():
    teacher = wrapped(Ending(lambda a, b: {"up": a, "down": -a}))
    student = trainee(wrapped(Ending(lambda a, b: {"down": -a, "up": a})), teacher)
    assert list(student(X)) == list(student.for_user()(X)) == ["up", "down"]
    close(student(X), teacher(X), 0)
    with pytest.raises(ValueError, match=r"shapes \[\(2, 4\)\], but the teacher"):
        trainee(wrapped(Ending(SINGLE["logits"])), teacher)


def test_an_output_that_the_student_lacks_is_named_and_keeps_its_place(capsys):
    teacher = wrapped(Ending(lambda a, b: (a, b, a.argmax(1))))
    student = trainee(wrapped(Ending(lambda a, b: (a, a.argmax(1), b[:, :2]))), teacher)
    assert "teacher's output 1, so the result returns None" in capsys.readouterr().err
    logits, missing, labels = student.for_user()(X)
    assert missing is None and torch.equal(labels, logits.argmax(1))
    assert len(student.returning(Outputs.as_tuple)(X)) == 2


def test_plain_containers_keep_each_place():
    assert plain_tree(Pair(X, [None, Answer(X)])) == (X, [None, {"logits": X, "note": None}])


def test_a_squeezed_batch_of_one_is_read_with_its_axis():
    model = wrapped(Ending(lambda a, b: (a.squeeze(), b.squeeze())))
    main, others = model.with_all_outputs()(X[:1])
    assert (main.shape, others["1"].shape) == ((1, 4), (1, 3))
    assert model.for_user()(X[:1])[0].shape == (4,)


def slow_binary(x, y):
    p, q = (y / 2).sigmoid(), (x / 2).sigmoid()
    return 4 * (p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).sum(1)


def slow_divergence(x, y):
    p, q = (y / 2).softmax(1), (x / 2).softmax(1)
    return 4 * (p * (p / q).log()).sum(1)


def test_the_loss_covers_every_head_and_its_gradient():
    network = Ending(lambda a, b: (a, b.softmax(1), b.sigmoid(), b))
    outputs = wrapped(network, output="classification").outputs
    x, y = ([randn(5, 3, seed=seed + k).requires_grad_() for k in range(4)] for seed in (0, 4))
    found = outputs.loss(*((one[0], dict(zip("123", one[1:], strict=True))) for one in (x, y)), 2.0)
    size = outputs.heads["3"].channels.variance
    expected = slow_divergence(x[0], y[0]) + slow_divergence(x[1], y[1]) + slow_binary(x[2], y[2])
    expected = expected + 30 * ((x[3] - y[3]) ** 2 / size).mean(1)
    close(found, expected)
    close(gradients(found.sum(), x), gradients(expected.sum(), x))


def test_masks_that_end_in_a_sigmoid_are_matched_one_by_one():
    model = wrapped(torch.nn.Sequential(kinds.build().body, torch.nn.Sigmoid()))
    y = randn(2, 4, 3, 3)
    assert model.kind.name == "segmentation"
    close(model.outputs.loss((y + 1, {}), (y, {}), 2.0), slow_binary(y + 1, y).mean((1, 2)))


@pytest.mark.parametrize("kind", ["norm", "match"])
def test_the_jvp_penalty_is_that_of_the_main_output_and_every_head_learns(kind):
    def step(end, tangent):
        teacher = wrapped(Ending(end)).double()
        student = trainee(wrapped(Ending(end, seed=1)).double(), teacher)
        guide = teacher.with_all_outputs()
        loss_fn = DistillationLoss(guide, student.outputs, Group(), 2.0, kind, 1.0, 1)
        loss, terms, _ = loss_fn(student.with_all_outputs(), X.double(), tangent, 0.2)
        return terms, torch.autograd.grad(loss, student.network.second.weight, allow_unused=True)

    terms, slope = step(DOUBLE["tuple"], tangent := randn(*X.shape))
    close(terms["jvp"], step(SINGLE["logits"], tangent)[0]["jvp"])
    close(slope, step(DOUBLE["tuple"], None)[1])
    assert slope[0].abs().max() > 0
