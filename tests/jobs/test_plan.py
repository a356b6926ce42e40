"""A plan has a value for every key that counts, and a given value always wins."""

import pytest
import torch
from torch import nn

import deepinv
from deepinv.errors import UserError
from deepinv.jobs.settings import task_names
from deepinv.jobs.unused import unused_warnings
from deepinv.options import conf_folder, recipes
from deepinv.trees import leaves
from tests import kinds, tiny
from tests.commands import composed, no_exports, planned, request_of, resolved
from tests.networks import any_size

EXPERIMENTS = sorted(path.stem for path in conf_folder().glob("experiment/*"))
MAKERS = "task=distill", "task=prune", "task=quantize", "task=quantize task.ratio=0.3"
TASKS = [f"task={task}" for task in task_names() if task != "compare"]
TASKS.append("task=compare task.candidate=tests.candidates:ten_classes")
COMMANDS = [*TASKS, *(f"{task} experiment=quick" for task in TASKS)]
COMMANDS += [f"experiment={name}" for name in EXPERIMENTS]
COMMANDS += [f"{task} task.control=noise" for task in MAKERS]
COMMANDS += [
    f"{task} synthesis={name}"
    for task in (*MAKERS, "task=invert", "task=calibrate")
    for name in recipes()
]


def fed(side):
    return [f"model.input_size=[3,{side},{side}]", "model.mean=[0]", "model.std=[1]"]


def plan_at(side, *overrides, **options):
    return planned(*fed(side), *overrides, model=any_size(**options), student=any_size())


@pytest.mark.parametrize("command", COMMANDS)
def test_a_plan_has_no_auto_and_resolves_to_itself(command):
    request, modules = request_of(*fed(32), *command.split()), {"model": any_size()}
    modules |= {"student": any_size()} if request.task.name == "distill" else {}
    plan, unused = resolved(request, **modules)
    assert not [key for key, value in leaves(plan.given()) if value in ("auto", None)]
    assert resolved(plan, **modules)[0].given() == plan.given()
    if command.startswith("experiment"):
        assert all("a module" in line for line in unused_warnings(request, plan, unused))


def test_a_given_value_wins_though_it_equals_the_recipes():
    given = {"lr": 0.15, "zoom": 0, "noise": 0}
    usual = plan_at(224, "synthesis=fields").synthesis.given()
    assert [usual[key] for key in given] == [0.2, 0.4, 0.08]
    typed = plan_at(224, "synthesis=fields", *(f"synthesis.{k}={v}" for k, v in given.items()))
    assert typed.synthesis.given() == usual | given
    keywords = {f"synthesis_{key}": value for key, value in given.items()}
    keywords |= {"input_size": (3, 224, 224), "mean": 0, "std": 1, "synthesis": "fields"}
    with no_exports():
        plan = deepinv.distill(any_size(), any_size(), dry_run=True, **keywords).plan
    assert plan["synthesis"] == typed.synthesis.given("json")


def test_small_images_are_varied_except_in_what_is_given():
    small, large = (plan_at(side, "task=invert").synthesis for side in (32, 224))
    assert (small.start, small.window) == (pytest.approx(1), pytest.approx(0))
    assert small.terms.class_.margin < large.terms.class_.margin
    assert plan_at(32, "task=invert", "synthesis.vary_small=false").synthesis.start == large.start
    own = plan_at(32, "task=invert", "synthesis.start=0", "synthesis.window=2.5").synthesis
    assert (own.start, own.window, own.terms) == (0, 2.5, small.terms)


def test_a_model_without_statistics_gets_more_and_calmer_steps():
    own, plain = (plan_at(32, "task=invert", norm=norm) for norm in (True, False))
    assert own.task.steps < plain.task.steps
    assert own.synthesis.momentum < plain.synthesis.momentum


def test_the_length_follows_the_size_and_the_classes_unless_it_is_given():
    def steps(side, classes, *overrides):
        student = any_size(classes)
        return planned(*fed(side), *overrides, model=student, student=student).task.steps

    assert steps(28, 10) < steps(32, 10) < steps(32, 100) < steps(224, 100)
    assert steps(224, 100, "task.steps=7") == steps(32, 10, "experiment=quick", "task.steps=7") == 7
    assert 4 * steps(32, 10, "experiment=quick") == steps(32, 10)


@pytest.mark.parametrize("task", ["distill", "quantize"])
def test_pruning_has_one_plan_however_it_is_spelled(task):
    own = f"task={'prune' if task == 'distill' else task}", "task.ratio=0.4"
    assert planned(f"task={task}", "student=pruned", "student.ratio=0.4") == planned(*own)


@pytest.mark.parametrize("word", ["mean=[0.5]", "std=[0.5]", "input_size=[1,9,9]", "output=raw"])
@pytest.mark.parametrize("task", ["distill", "quantize"])
def test_how_a_student_is_fed_is_of_no_use_to_a_pruning(task, word):
    request = request_of(f"task={task}", "student=pruned", f"student.{word}")
    (line,) = unused_warnings(request, *resolved(request))
    assert line.startswith(f"student.{word.partition('=')[0]}=") and ": not used with" in line


@pytest.mark.parametrize("size", [[1, 784], [1, 4, 14, 14]])
def test_an_input_that_is_no_picture(size):
    message = "input_size=.*jobs take 2-D images.*library.*any shape"
    with pytest.raises(UserError, match=f"^model.{message}"):
        composed(f"model.input_size={size}")
    with pytest.raises(UserError, match=f"^{message}"):
        deepinv.quantize(tiny.teacher(), input_size=size)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("start", [None, nn.init.kaiming_normal_])
def test_a_student_that_has_learned_keeps_its_weights_and_gets_a_gentle_rate(norm, start):
    layers = nn.Conv2d(3, 16, 3), *[nn.BatchNorm2d(16)] * norm, nn.ReLU(), nn.Flatten()
    student = nn.Sequential(*layers, nn.Linear(576, 10))
    for layer in (student[0], student[-1]) if start else ():
        start(layer.weight), nn.init.zeros_(layer.bias)

    def training():
        task = planned(*fed(8), model=any_size(), student=student).task
        return task.lr, task.inherit

    assert training() == (0.02, True)
    optimizer, images = torch.optim.Adam(student.parameters()), torch.randn(10, 3, 8, 8)
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(student(images), torch.arange(10)).backward()
        optimizer.step()
    assert training() == (0.001, False)


def test_the_arguments_of_an_added_term_arrive_as_they_were_given():
    term = {
        "_target_": f"{__name__}:Term",
        "weight": 1.0,
        "table": {0: 2.0},
        "empty": {},
        "none": None,
    }
    result = deepinv.run("invert", synthesis_terms={"own": term}, dry_run=True)
    assert result.plan["synthesis"]["terms"]["own"]["empty"] == {}
    assert Term.seen == {"table": {0: 2.0}, "empty": {}, "none": None}


class Term:
    def __init__(self, **keywords):
        Term.seen = keywords

    def __call__(self, batch):
        return batch.images.mean()


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("task=quantize task.control=noise task.steps=9", "steps=9"),
        ("task=quantize synthesis=folder synthesis.data=x task.images=8", "images=8"),
        ("task=prune synthesis=folder synthesis.data=x task.images=8", "images=8"),
    ],
)
def test_keys_for_making_images_are_named_when_none_are_made(command, named):
    request = request_of(*fed(32), *command.split())
    assert any(
        named in line for line in unused_warnings(request, *resolved(request, model=any_size()))
    )


def test_a_recovery_flips_as_the_task_does_unless_it_is_told():
    words = "task=quantize", "task.ratio=0.3", "task.flip=false"
    assert not plan_at(32, *words).task.recovery.flip
    assert plan_at(32, *words, "task.recovery.flip=true").task.recovery.flip


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": ["quantize", "export"]}, "needs images before quantize"),
        ({"stages": ["images", "judge", "quantize"]}, "judge before quantize"),
        ({"ratio": 0.2, "student": {"source": "pruned", "ratio": 0.6}}, "0.6 and .*0.2 differ"),
    ],
)
def test_settings_that_contradict_each_other(settings, message):
    with pytest.raises(UserError, match=message):
        deepinv.run("quantize", **settings, dry_run=True)


@pytest.mark.parametrize(
    ("side", "given", "source"),
    [
        (96, {}, "drawn"),
        (64, {}, "pixels"),
        (96, {"weight_bits": 4}, "pixels"),
        (96, {"classes": [1], "batch_size": 8}, "drawn"),
        (96, {"synthesis_lr": 0.1}, "pixels"),
        (96, {"synthesis": "calibration"}, "pixels"),
    ],
)
def test_large_images_for_eight_bits_are_drawn_unless_a_setting_asks_for_more(side, given, source):
    fed = {"input_size": (3, side, side), "mean": 0.5, "std": 0.25, "dry_run": True}
    plan = deepinv.quantize(kinds.build(), **fed, **given, stages=["images"]).plan
    assert plan["synthesis"]["source"] == source
