"""``task=invert``."""

import itertools

import pytest
import torch

import deepinv
from deepinv.images.folders import to_uint8
from deepinv.models import fashion
from deepinv.models.weights.loading import save_weights
from tests import reference
from tests.commands import (
    INVERT,
    SMALL,
    check_autocast,
    metrics,
    saved_images,
    shared_figures,
    summary,
    train,
)
from tests.networks import teacher
from tests.reference import close

EXACT = [*INVERT, "precision=fp64"]
FASHION = {"input_size": (1, 28, 28), "mean": fashion.MEAN, "std": fashion.STD}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("invert")
    train(folder, *EXACT)
    return folder


def test_the_library_makes_the_images_of_the_command_line(one_rank):
    images, labels = deepinv.invert(
        teacher().network, 7, **FASHION, steps=3, batch_size=4, precision="fp64"
    )
    close((to_uint8(images), labels), saved_images(one_rank), 0)


OWN = "+synthesis.terms.mine={_target_:tests.terms.%s,weight:100%s}"


def same_images(folder, other):
    close(saved_images(folder), saved_images(other), 0)
    if len(metrics(folder)) == len(metrics(other)):  # groups side by side share their rows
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
        "synthesis=generator task.batch_size=2 task.images=4 task.steps=2",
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
    assert figures["controls"]["real"]["model_accuracy"] > 85


def test_the_verifier_and_real_images_take_no_part(one_rank, tmp_path, idx_folder):
    train(tmp_path / "run", *EXACT, "verifier=fashion", f"eval.data={idx_folder}", "log_every=9")
    close(saved_images(tmp_path / "run"), saved_images(one_rank), 0)


def test_the_default_recipe_works(tmp_path):
    train(tmp_path, "task=invert", "task.images=20", "precision=fp32")
    figures = summary(tmp_path)
    assert figures["model_accuracy"] >= 85
    assert figures["gap"] < 0.6 * figures["controls"]["noise"]["gap"]
    assert saved_images(tmp_path)[1].bincount().tolist() == [2] * 10


def test_carried_statistics_bring_small_batches_closer(tmp_path):
    small = ["task=invert", "task.images=10", "task.batch_size=1", "task.steps=25"]
    small += ["synthesis.terms.statistics.weight=200"]  # so that no other term decides the gap
    for carry in (0, 1):
        train(tmp_path / str(carry), *small, "precision=fp32", f"statistics.carry={carry}")
    assert summary(tmp_path / "1")["gap"] < 0.9 * summary(tmp_path / "0")["gap"]


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "statistics.first_layer_weight=5",
        "synthesis.min_size=8",
        "student.name=teacher student.pretrained=true synthesis.terms.disagreement.weight=1",
    ],
)
def test_each_setting_changes_the_job(one_rank, tmp_path, change):
    train(tmp_path, *EXACT, *change.split())
    assert shared_figures(tmp_path) != shared_figures(one_rank)


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_half_precision_rounds_as_its_format_does(tmp_path, name):
    check_autocast(tmp_path, name, INVERT)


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
        ("synthesis.stages=[[0.5,1]]", "synthesis.stages=.*scale 1"),
        ("synthesis.stages=[[2,1]]", "synthesis.stages.0.0=2: "),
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
        (f"statistics.targets={fashion.TEACHER_WEIGHTS}", "an inspection"),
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
