"""``task=invert`` and ``deepinv.invert``."""

import copy
import dataclasses
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn

import deepinv
from deepinv.data.folders import to_bytes
from deepinv.data.judging import Judge
from deepinv.distributed.group import Group
from deepinv.models import fashion
from deepinv.models.weights import load_weights, save_weights
from deepinv.tasks.batches import Batches
from tests import reference
from tests.jobs import (
    INVERT,
    ROOT,
    SMALL,
    composed,
    cpu_context,
    metrics,
    saved_images,
    shared_figures,
    summary,
    train,
)
from tests.reference import close

EXACT = [*INVERT, "precision=fp64"]
FED = {"input_size": (2, 6, 9), "mean": [0.4, 0.5], "std": 0.25, "steps": 3}
FASHION = {"input_size": (1, 28, 28), "mean": fashion.MEAN, "std": fashion.STD}
OWN = "+synthesis.terms.mine={_target_:tests.test_invert.%s,weight:100%s}"


def teacher():
    model = fashion.build("teacher").eval()
    load_weights(model.network, fashion.TEACHER_WEIGHTS)
    return model


def brightness(batch, sign=1):
    return sign * batch.images.mean((1, 2, 3))


def make_brightness(sign):
    return lambda batch: brightness(batch, sign)


class Brightness(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.register_buffer("sign", torch.full((1, 1), float(sign)))

    def forward(self, batch):
        return (brightness(batch)[:, None] @ self.sign).mean()


def unreduced(batch):
    return batch.images


def full_size(batch):
    return (batch.images - torch.ones(28, 28)).mean()


def detached(batch):
    return brightness(batch).detach()


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("invert")
    train(folder, *EXACT)
    return folder


def same_images(folder, other):
    close(saved_images(folder), saved_images(other), 0)
    close(shared_figures(folder), shared_figures(other), 1e-7)
    for key in ("gaps", "class_diversity", "model_accuracy"):
        close(summary(folder)[key], summary(other)[key], 1e-7)
        close(*(summary(run)["controls"]["real"][key] for run in (folder, other)), 1e-7)


@pytest.mark.parametrize(
    "changes",
    [
        "task.classes=[3,5]",
        "statistics.carry=1 synthesis.terms.jvp.weight=1",
        "experiment=deepinversion task.batch_size=2",
        "synthesis=generator task.batch_size=2 task.images=4",
    ],
)
def test_ranks_and_micro_batches_make_the_images_of_one_process(ranks, tmp_path, changes):
    overrides = [*EXACT, *changes.split()]
    train(tmp_path / "one", *overrides)
    ranks.run(train, tmp_path / "three", *overrides)
    ranks.run(train, tmp_path / "parts", *overrides, "task.micro_batch=1")
    same_images(tmp_path / "three", tmp_path / "one")
    same_images(tmp_path / "parts", tmp_path / "one")


def test_the_files_and_figures(tmp_path):
    other = fashion.build("student").eval()
    reference.trained(other.network)
    save_weights(other.network, tmp_path / "other.safetensors")
    verifier = ["verifier=fashion", "verifier.name=student"]
    verifier += [f"verifier.weights={tmp_path}/other.safetensors"]
    train(tmp_path / "run", *EXACT, "task.classes=['t-shirt/top',9]", *verifier)
    folders = {path.name: len(list(path.iterdir())) for path in (tmp_path / "run/images").iterdir()}
    assert folders == {"000_T_shirt_top": 4, "009_Ankle_boot": 3}
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]
    for row in metrics(tmp_path / "run"):
        assert row["loss"] == pytest.approx(sum(v for k, v in row.items() if "loss/" in k))

    pixels, labels = saved_images(tmp_path / "run")
    images, figures, model = pixels.double() / 255, summary(tmp_path / "run"), teacher().double()
    for key, judge in (("model_accuracy", model), ("verifier_accuracy", other.double())):
        close(figures[key], 100 * (judge(images).argmax(1) == labels).double().mean().item())
    features = other.network[:-1]((images - other.mean) / other.std)
    for label in (0, 9):
        pairs = itertools.combinations(features[labels == label], 2)
        distances = torch.stack([1 - a @ b / a.norm() / b.norm() for a, b in pairs])
        close(figures["class_diversity"][str(label)], distances.mean().item(), 1e-7)
    gaps = reference.statistics(model.network, lambda _: model(images))[1]
    close(figures["gaps"], {name: gap.item() for name, gap in gaps.items()})
    assert figures["controls"]["real"]["model_accuracy"] > 92


def test_the_verifier_and_real_images_take_no_part(one_rank, tmp_path, idx_folder):
    train(tmp_path / "run", *EXACT, "verifier=fashion", f"eval.data={idx_folder}", "log_every=9")
    close(saved_images(tmp_path / "run"), saved_images(one_rank), 0)


def test_the_default_recipe_works(tmp_path):
    train(tmp_path, "task=invert", "task.images=20", "task.steps=60", "precision=fp32")
    figures = summary(tmp_path)
    assert figures["model_accuracy"] >= 85
    assert figures["gap"] < 0.6 * figures["controls"]["noise"]["gap"]
    assert saved_images(tmp_path)[1].bincount().tolist() == [2] * 10


def test_carried_statistics_bring_small_batches_closer(tmp_path):
    small = ["task=invert", "task.images=12", "task.batch_size=1", "task.steps=25"]
    for carry in (0, 1):
        train(tmp_path / str(carry), *small, "precision=fp32", f"statistics.carry={carry}")
    assert summary(tmp_path / "1")["gap"] < summary(tmp_path / "0")["gap"]


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "precision=bf16",
        "precision=fp16",
        "statistics.first_layer_weight=5",
        "synthesis.min_size=8",
        "student.name=teacher student.pretrained=true synthesis.terms.disagreement.weight=1",
    ],
)
def test_each_setting_changes_the_job(one_rank, tmp_path, change):
    train(tmp_path, *EXACT, *change.split())
    assert shared_figures(tmp_path) != shared_figures(one_rank)


@pytest.mark.parametrize("target", ["brightness", "make_brightness", "Brightness"])
def test_a_term_of_ones_own(one_rank, tmp_path, target):
    train(tmp_path, *EXACT, OWN % (target, ",sign:-1"))
    assert -100 < metrics(tmp_path)[0]["loss/mine"] < -20
    assert saved_images(tmp_path)[0].float().mean() > saved_images(one_rank)[0].float().mean() + 5


def test_the_jvp_term_moves_the_images_of_a_relu_network(one_rank, tmp_path):
    train(tmp_path, *EXACT, "synthesis.terms.jvp.weight=100")
    assert not torch.equal(saved_images(tmp_path)[0], saved_images(one_rank)[0])


def test_distilling_from_pixels(ranks, tmp_path):
    overrides = [*SMALL, "synthesis=pixels", "precision=fp64", "synthesis.min_size=8"]
    overrides += ["synthesis.terms.disagreement.weight=1"]
    train(tmp_path / "one", *overrides)
    ranks.run(train, tmp_path / "three", *overrides, "task.micro_batch=1")
    close(shared_figures(tmp_path / "three"), shared_figures(tmp_path / "one"), 1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("task.classes=[1,10]", "task.classes has 10.* 0 to 9"),
        ("task.classes=[-1]", "task.classes has -1"),
        ("task.classes=[hat]", "task.classes has hat"),
        ("task.classes=[]", "task.classes"),
        ("task.images=0", "task.images=0"),
        ("task.micro_batch=0", "task.micro_batch=0"),
        ("synthesis.steps=9", "synthesis.steps=9 .*task.steps"),
        ("synthesis.stages=[[0.5,1]]", "synthesis.stages.*scale 1"),
        ("synthesis.terms.disagreement.weight=1", "needs a trained student"),
        ("+synthesis.terms.clas.weight=1", "synthesis.terms.clas._target_"),
        (OWN % ("nothing", ""), "mine._target_=.*nothing"),
        (OWN % ("Brightness", ""), "mine._target_=.*sign"),
        (OWN % ("brightness", ",size:1"), "term mine.*size"),
        (OWN % ("unreduced", ""), "term mine.*one value per image"),
        (OWN % ("detached", ""), "term mine.*no gradient"),
        (OWN % ("full_size", "") + " synthesis.min_size=8", r"term mine, .* size \[\d+, "),
        ("statistics.carry=1 statistics.scope=replica", "needs statistics.scope=global"),
        ("statistics.targets=/no/such", "statistics.targets: .*/no/such"),
        (f"statistics.targets={fashion.TEACHER_WEIGHTS}", "task=inspect"),
        ("verifier.name=resnet50", "verifier=timm"),
        (
            "verifier=fashion model.classes=[a,b,c,d,e,f,g,h,i,j] "
            "verifier.classes=[B,A,c,d,e,f,g,h,i,j]",
            "another order",
        ),
    ],
)
def test_a_bad_setting(refused, changes, message):
    refused(message, *INVERT, *changes.split())


def test_random_weights_that_were_asked_for_give_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="still 0 and 1"):
        train(tmp_path, *INVERT, "model.pretrained=false")


@pytest.mark.parametrize(("images", "warned"), [(127, True), (128, False)])
def test_a_gpu_with_few_images_is_named(capsys, images, warned):
    context = cpu_context(group=Group(0, 8))
    world = dataclasses.replace(context.world, device=torch.device("cuda"))
    task = composed("experiment=invert_8gpu", f"task.images={images}").task
    Batches(task, "ab", dataclasses.replace(context, world=world))
    assert ("task.batch_size=512" in capsys.readouterr().err) == warned


def test_the_library_makes_the_images_of_the_command_line(one_rank):
    images, labels = deepinv.invert(
        teacher().network, 7, **FASHION, steps=3, batch_size=4, precision="fp64"
    )
    close((to_bytes(images), labels), saved_images(one_rank), 0)


def check_library(count):
    model = reference.network()
    alone = deepinv.invert(model, count, **FED, batch_size=4, sync=False)
    wrapped = nn.parallel.DistributedDataParallel(model)
    close(deepinv.invert(wrapped, count, **FED, batch_size=4), alone, 1e-8)


@pytest.mark.parametrize("count", [1, 7, 43])
def test_the_library_returns_the_whole_set_on_every_rank(ranks, count):
    ranks.run(check_library, count)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_library_leaves_everything_as_it_was(mode):
    model = reference.network().train()
    model[0].requires_grad_(False)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with mode():
        images, labels = deepinv.invert(model, 5, **FED, classes=[2, 0], precision="fp32")
    assert (images.shape, labels.tolist()) == ((5, 2, 6, 9), [2, 0, 2, 0, 2])
    assert 0 <= images.min() < images.max() <= 1
    close(model.state_dict(), before.state_dict(), 0)
    close(torch.get_rng_state(), state, 0)
    assert all(layer.training and not layer._forward_pre_hooks for layer in model.modules())
    for ours, theirs in zip(model.parameters(), before.parameters(), strict=True):
        assert (ours.requires_grad, ours.grad, ours.dtype) == (
            theirs.requires_grad,
            None,
            theirs.dtype,
        )


class Rigid(nn.Module):
    """Takes one size and one memory format, and no empty batch."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4))
        self.head = nn.Linear(4 * 25 * 25, 2)

    def forward(self, x):
        return {"logits": self.head(self.body(x).view(len(x), -1))}


def check_rigid():
    model, fed = reference.trained(Rigid()), {**FED, "input_size": (3, 200, 200), "mean": 0.5}
    close(deepinv.invert(model, 2, **fed), deepinv.invert(model, 2, **fed, sync=False), 1e-8)


def test_a_model_that_takes_only_its_own_size(ranks):
    ranks.run(check_rigid)


class Squeezing(nn.Sequential):
    def forward(self, x):
        return self[-1](input=nn.Sequential(*list(self)[:-1])(x).squeeze())


@pytest.mark.parametrize("habit", ["softmax", "squeeze", "method", "closure"])
def test_habits_of_models_change_nothing(habit):
    model = reference.network().train()
    expected, before = deepinv.invert(model, 3, **FED), copy.deepcopy(model.state_dict())
    if habit == "softmax":
        model.append(nn.Softmax(1))
    elif habit == "squeeze":
        model = Squeezing(*model)
    else:
        forward = model.forward
        model.forward = forward if habit == "method" else lambda x: forward(x)
    close(deepinv.invert(model, 3, **FED, micro_batch=2), expected, 1e-7)
    close(model.state_dict(), before, 0)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_judge_takes_a_head_that_is_called_by_keyword():
    model, x = reference.network().eval(), reference.randn(4, 2, 6, 9)
    judges = [Judge(one, (2, 6, 9)) for one in (model, Squeezing(*model))]
    for judge in judges:
        judge.add(x, torch.tensor([0, 0, 1, 1]))
    assert judges[0].verdict(Group()) == judges[1].verdict(Group())


def test_the_library_warns_of_an_untrained_model():
    model = nn.Sequential(nn.Conv2d(2, 2, (6, 9)), nn.BatchNorm2d(2), nn.Flatten())
    with pytest.warns(UserWarning, match="still 0 and 1"):
        deepinv.invert(model, 2, **FED)


def test_the_library_takes_terms_and_targets():
    model = reference.network().eval()
    plain = deepinv.invert(model, 4, **FED)[0]
    assert (
        deepinv.invert(model, 4, **FED, terms={"dark": (1e3, brightness)})[0].mean() < plain.mean()
    )
    assert not torch.equal(deepinv.invert(model, 4, **FED, terms={"class": 0})[0], plain)
    moved = copy.deepcopy(model)
    moved[4].running_mean += 1
    targets = {"4": deepinv.Moments(1, moved[4].running_mean, moved[4].running_var)}
    aimed = deepinv.invert(model, 4, **FED, targets=targets, terms={"class": 0})
    close(aimed, deepinv.invert(moved, 4, **FED, terms={"class": 0}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"count": 0}, "count=0"),
        ({"std": [1, 0]}, "std.1=0"),
        ({"mean": [0, 0, 0]}, "3 values"),
        ({"input_size": (3, 6, 9), "mean": 0}, "cannot classify"),
        ({"classes": [3]}, "^classes has 3"),
        ({"precision": "half"}, "precision=half"),
        ({"terms": {"tv": 1}}, "total_variation"),
        ({"model": nn.Flatten()}, "no BatchNorm"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        deepinv.invert(**{"model": reference.network(), "count": 2, **FED, **changes})


def test_importing_the_library_loads_no_application():
    heavy = {"hydra", "omegaconf", "wandb", "timm", "transformers", "matplotlib", "onnx"}
    code = f"import sys, deepinv; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
