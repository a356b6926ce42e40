"""``student=pruned``."""

import copy
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import deepinv
from deepinv.compression.pruning import pruner
from deepinv.compression.pruning.refit import refit
from deepinv.evaluation.cost import count_macs
from deepinv.jobs.ratio_search import RatioSearch
from deepinv.models import fashion
from deepinv.synthesis import loss_terms
from deepinv.training.trainer import Trainer
from tests import tiny
from tests.commands import SMALL, metrics, no_exports, shared_figures, summary, train
from tests.reference import close
from tests.resuming import Killed, cut_off

PRUNED = [*SMALL, "student=pruned", "task.images=10"]


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    train(folder, *PRUNED, export=True)
    return folder


def test_three_ranks_prune_like_one(ranks, tmp_path):
    overrides = [*PRUNED, *tiny.TEACHER, "precision=fp64", "jvp.kind=match"]
    train(one := tmp_path / "one", *overrides)
    ranks.run(train, three := tmp_path / "three", *overrides)
    close(shared_figures(three), shared_figures(one), 1e-6)
    close(*(load_file(run / "student.safetensors") for run in (three, one)), 1e-5)


def test_each_phase_shows_progress_and_a_term_of_no_weight_never_runs_the_student(tmp_path, capsys):
    with mock.patch.object(loss_terms, "kl_disagreement") as term:
        train(tmp_path, *PRUNED, *tiny.TEACHER)
    assert not term.called and "loss/disagreement" not in metrics(tmp_path)[0]
    phases = set(re.findall(r"^(.*): 0/\d+$", capsys.readouterr().out, re.MULTILINE))
    assert phases >= {"synthesising images", "measuring channels", "refitting layers"}


def test_the_pruned_student_is_smaller_and_loads(pruned):
    figures, original = summary(pruned), fashion.build("teacher")
    assert 0.67 < figures["macs"] / figures["teacher_macs"] <= 0.7
    assert min(figures["latency_ms"], figures["teacher_latency_ms"]) > 0
    assert metrics(pruned)[0]["loss/features"] > 0
    before = copy.deepcopy(original.state_dict())
    student = deepinv.load_pruned(
        nn.DataParallel(original.network), f"{pruned}/student.safetensors"
    )
    close(original.state_dict(), before, 0)
    assert sum(weight.numel() for weight in student.parameters()) == figures["parameters"]
    images, program = torch.rand(5, 1, 28, 28), torch.export.load(pruned / "student.pt2").module()
    close(student((images - original.mean) / original.std), program(images), 1e-4)


def test_a_job_that_is_killed_in_its_refit_goes_on_from_there(pruned, tmp_path):
    job, fitted = PRUNED, []

    def dying(*args):
        fitted.append(next(iter(args[2])))
        if len(fitted) == 3:
            raise Killed
        refit(*args)

    with mock.patch.object(pruner, "refit", dying):
        assert not cut_off(tmp_path, job, 1000)
        with mock.patch.object(pruner.Pruner, "survey", side_effect=AssertionError):
            train(tmp_path, *job)
    assert fitted[2] == fitted[3] and len(set(fitted)) == len(fitted) - 1
    close(*(load_file(run / "student.safetensors") for run in (tmp_path, pruned)), 0)


AUTO = [*SMALL, "task=prune", "task.ratio=Auto", "task.images=10"]
FED = {"input_size": (1, 28, 28), "mean": fashion.MEAN, "std": fashion.STD, "progress": False}
BRIEF = {"images": 64, "synthesis_steps": 8, "steps": 4, "eval_holdout": 0}


@no_exports()
def test_the_automatic_ratio_is_the_largest_that_meets_the_mark():
    found = []
    for mark in (50, 85):
        result = deepinv.prune(fashion.teacher(), **FED, **BRIEF, ratio="auto", min_fidelity=mark)
        figures = result.summary
        found.append(ratio := figures["ratio"])
        fidelities = {row["ratio"]: row["fidelity"] for row in figures["ratio_search"]}
        assert figures["macs"] <= (1 - ratio) * figures["teacher_macs"]
        above = min((one for one in fidelities if one > ratio), default=None)
        assert fidelities[ratio] >= mark and (not above or fidelities[above] < fidelities[ratio])
    assert found[0] > found[1] > 0
    assert "Fidelity and latency against the ratio" in result.report.html()


@no_exports()
def test_where_no_cut_is_good_enough_the_model_stays_whole():
    result = deepinv.prune(fashion.teacher(), **FED, **BRIEF, ratio="auto", min_fidelity=100)
    assert result.summary["ratio"] == 0
    close(result.model.network.state_dict(), fashion.teacher().state_dict(), 0)


def test_a_search_that_could_not_tell_cuts_apart_is_refused():
    with pytest.raises(ValueError, match="same images, so images must be a number"):
        deepinv.prune(fashion.teacher(), **FED, ratio="auto", images="online")
    silent = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Sigmoid())
    silent[2].bias.data -= 20
    with no_exports(), pytest.raises(ValueError, match="next to nothing in drawn images"):
        deepinv.prune(silent, **FED, ratio="auto", output="raw")


def test_a_search_goes_on_from_its_last_try_and_is_the_same_on_three_ranks(ranks, tmp_path):
    job, tried, attempt = [*AUTO, *tiny.TEACHER, "precision=fp64"], [], RatioSearch._try
    whole, again = tmp_path / "whole", tmp_path / "again"
    ranks.run(train, whole, *job)

    def dying(self, ratio, *args, **options):
        tried.append(ratio)
        if len(tried) == 2:
            raise Killed
        return attempt(self, ratio, *args, **options)

    with mock.patch.object(RatioSearch, "_try", dying):
        assert not cut_off(again, job, 1000)
        train(again, *job)
    assert tried[1] == tried[2] and len(set(tried)) == len(tried) - 1
    assert summary(again)["ratio"] == summary(whole)["ratio"]
    close(*(load_file(run / "student.safetensors") for run in (again, whole)), 1e-5)


def test_a_recovery_that_does_harm_is_undone_also_after_a_resume(tmp_path):
    job = [*PRUNED, "task.lr=3", "task.steps=6"]
    train(tmp_path / "cut", *job, "task.stages=[images,prune,export]")
    update = Trainer.update

    def dying(self, loss):
        if self.done == 4:
            raise Killed
        update(self, loss)

    with mock.patch.object(Trainer, "update", dying):
        assert not cut_off(tmp_path / "trained", job, 1000)
    train(tmp_path / "trained", *job)
    assert summary(tmp_path / "trained")["recovered"] is False
    close(*(load_file(tmp_path / run / "student.safetensors") for run in ("cut", "trained")), 0)


def test_a_pruned_model_can_be_pruned_again(pruned, tmp_path):
    train(tmp_path, *PRUNED, f"model.weights={pruned}/student.safetensors")
    assert summary(tmp_path)["teacher_macs"] == summary(pruned)["macs"]
    twice = deepinv.load_pruned(fashion.build("teacher").network, tmp_path / "student.safetensors")
    assert count_macs(twice, torch.rand(1, 1, 28, 28)) == summary(tmp_path)["macs"]


class Auxiliary(nn.Sequential):
    def __init__(self):
        super().__init__(tiny.teacher(), nn.Linear(10, 10))

    def forward(self, x):
        return (logits := self[0](x)), self[1](logits)


def test_a_head_that_gets_no_gradient_on_several_ranks(ranks, tmp_path):
    model = ["model.source=custom", f"model.factory={__name__}:Auxiliary"]
    model += ["model.input_size=[1,28,28]", "model.mean=[0]", "model.std=[1]"]
    ranks.run(train, tmp_path, *PRUNED, *model)
    assert len(metrics(tmp_path)) == 4


def test_a_plan_for_another_model_is_named(pruned, tmp_path):
    with pytest.raises(ValueError, match=r"student\.safetensors does not fit"):
        deepinv.load_pruned(nn.Linear(2, 2), pruned / "student.safetensors")
    save_file({"a": torch.zeros(1)}, tmp_path / "b.safetensors", {"channel_plans": "{"})
    with pytest.raises(ValueError, match=r"channel plan in .*b\.safetensors"):
        deepinv.load_pruned(nn.Linear(2, 2), tmp_path / "b.safetensors")


def test_pruning_keeps_more_with_synthetic_images_than_with_noise(tmp_path):
    short = ["task.images=64", "synthesis.steps=30", "task.steps=20", "student.ratio=0.5"]
    train(tmp_path, "student=pruned", *short, "controls=true", all_images=True)
    scores = {name: one["accuracy"] for name, one in summary(tmp_path)["controls"].items()}
    assert min(scores["synthetic"], scores["real"]) > max(78, scores["noise"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("student=pruned student.ratio=0.999", r"student.ratio=0.999: at most 0\.9\d+ of"),
        ("student=pruned student.ratio=30", "student.ratio=30: .*less than 1"),
        ("student=pruned student.ratio=0", "student.ratio=0: .*greater than 0"),
        ("student=pruned student.name=resnet18", "takes only a ratio"),
        ("student.ratio=0.3", "student.ratio=0.3 is for student=pruned"),
    ],
)
def test_a_bad_setting(refused, changes, message):
    refused(message, *changes.split())
