"""The command line, end to end."""

import json
import re
from functools import partial

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

from deepinv.images.idx import read_idx
from deepinv.models import fashion
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.models.weights.loading import load_weights
from deepinv.options import conf_folder
from tests.commands import (
    SMALL,
    check_autocast,
    composed,
    launch,
    metrics,
    planned,
    shared_figures,
    summary,
    train,
    wandb_records,
)
from tests.reference import close

TERMS = ["statistics", "class", "disagreement", "distillation", "features", "jvp"]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    train(folder, *SMALL, "precision=fp64", all_images=True)
    return folder


@pytest.fixture(scope="module")
def eight_ranks(tmp_path_factory):
    """More ranks than images, with no output_dir and wandb as it comes."""
    home = tmp_path_factory.mktemp("eight")
    result = launch("train.py", "--local-rank=0", *SMALL, "precision=fp64", cwd=home, ranks=8)
    assert result.returncode == 0, result.stderr
    (folder,) = (home / "outputs").iterdir()
    return folder, result


def same_job(folder, reference):
    close(shared_figures(folder), shared_figures(reference), 1e-8)
    name = next(folder.glob("*.safetensors")).name
    close(load_file(folder / name), load_file(reference / name), 1e-6)


def test_eight_ranks_run_the_job_of_one(eight_ranks, one_rank):
    same_job(eight_ranks[0], one_rank)


def test_three_ranks_run_the_job_of_one(ranks, one_rank, tmp_path):
    ranks.run(partial(train, all_images=True), tmp_path, *SMALL, "precision=fp64")
    same_job(tmp_path, one_rank)
    assert summary(tmp_path)["world_size"] == 3


def test_the_run_folder_and_the_terminal(eight_ranks):
    folder, result = eight_ranks
    rows = metrics(folder)
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    for row in rows:
        assert all(row[f"loss/{term}"] != 0 for term in TERMS if term != "disagreement")
        assert row["loss"] == pytest.approx(sum(row[f"loss/{term}"] for term in TERMS[3:]))
        gaps = [value for name, value in row.items() if name.startswith("gap/")]
        weight = planned("synthesis=generator").synthesis.terms.statistics.weight
        assert weight * sum(gaps) == pytest.approx(row["loss/statistics"])
        assert len({row[f"replica/{rank}/statistics"] for rank in range(5)}) == 5
    assert summary(folder).items() >= {"format_version": 1, "world_size": 8}.items()
    assert yaml.safe_load((folder / "config.yaml").read_text())["task"]["steps"] == 4
    assert Image.open(folder / "grid.png").width > 28
    assert len(re.findall(r"^step \d/4 ", result.stdout, re.MULTILINE)) == 4
    assert re.search(r"^plan:\n  task .*\bsteps=4\s+batch_size=7", result.stdout, re.M | re.S)
    assert result.stdout.count("Finished") == 1
    assert str(folder) in result.stdout.partition("Finished")[2]


def test_the_offline_wandb_run_holds_the_metrics_and_images(eight_ranks):
    folder = eight_ranks[0]
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    history = [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in wandb_records(path)
        if record.HasField("history")
    ]
    for logged, row in zip(history, metrics(folder), strict=True):
        assert logged["_step"] == row.pop("step")
        assert logged.items() >= row.items()
    expected = {
        "accuracy",
        "gap/stage1.norm",
        "replica/4/statistics",
        "throughput/images_per_second",
    }
    assert history[-1].keys() >= expected | {f"loss/{term}" for term in TERMS}
    assert history[-1].keys() >= {"curves.path", "layer_gaps.path"}
    picture = Image.open(path.parent / "files" / history[-1]["images.path"])
    assert picture.tobytes() == Image.open(folder / "grid.png").tobytes()


def test_the_exported_student_scores_what_the_summary_says(eight_ranks):
    folder = eight_ranks[0]
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    student = fashion.build("slim").eval()
    load_weights(student.network, folder / "student.safetensors")
    logits = torch.export.load(folder / "student.pt2").module()(images / 255)
    close(logits, student(images / 255), 1e-4)
    close(OnnxModule((folder / "student.onnx").read_bytes())(images / 255), logits, 1e-4)
    score = (logits.argmax(1) == labels).sum().item() / 10
    assert score == pytest.approx(summary(folder)["accuracy"], abs=0.11)


def test_the_bundled_models(one_rank):
    figures = summary(one_rank)
    assert figures["eval_images"] == 1000
    assert figures["teacher_accuracy"] >= 92
    assert 3 * figures["parameters"] <= figures["teacher_parameters"]
    assert fashion.TEACHER_WEIGHTS.stat().st_size < 1_000_000


def test_the_student_learns_from_synthetic_images_and_not_from_noise(tmp_path):
    for control in ("none", "noise"):
        train(tmp_path / control, "task.steps=100", f"task.control={control}", all_images=True)
    assert summary(tmp_path / "none")["accuracy"] > 55
    assert summary(tmp_path / "noise")["accuracy"] < 40


def test_evaluation_and_logging_do_not_shape_the_student(one_rank, tmp_path, idx_folder):
    changes = [f"eval.data={idx_folder}", "eval.every=1", "log_every=3"]
    train(tmp_path / "run", *SMALL, "precision=fp64", *changes)
    close(*(load_file(run / "student.safetensors") for run in (tmp_path / "run", one_rank)), 0)


@pytest.mark.parametrize(
    "change",
    [
        "seed=-1",
        "jvp.kind=match",
        "jvp.kind=none",
        "statistics.divergence=l2",
        "task.pool_size=3",
        "task.optimizer=adamw",
        "task.inherit=false",
        "task.colour=0.9",
        "task.head_start=1",
        "task.feature_weight=0",
    ],
)
def test_each_setting_changes_the_job(one_rank, tmp_path, change):
    train(tmp_path, *SMALL, "precision=fp64", change)
    assert metrics(tmp_path)[-1]["loss"] != metrics(one_rank)[-1]["loss"]
    assert ("loss/jvp" in metrics(tmp_path)[-1]) == (change != "jvp.kind=none")


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_half_precision_rounds_as_its_format_does(tmp_path, name):
    check_autocast(tmp_path, name, SMALL)


def test_replica_scope_averages_the_ranks_by_sample_count(ranks, tmp_path):
    ranks.run(
        train, tmp_path, *SMALL, "statistics.scope=replica", "synthesis.terms.statistics.weight=1"
    )
    row = metrics(tmp_path)[-1]
    own = [row[f"replica/{rank}/statistics"] for rank in range(3)]
    assert row["loss/statistics"] == pytest.approx((2 * own[0] + 2 * own[1] + own[2]) / 5)


def test_dropout_repeats_on_one_world_size(ranks, one_rank, tmp_path):
    for name in "ab":
        ranks.run(train, tmp_path / name, *SMALL, "precision=fp64", "+student.options.dropout=0.5")
    assert shared_figures(tmp_path / "a") == shared_figures(tmp_path / "b")
    assert metrics(tmp_path / "a")[0]["loss"] != pytest.approx(metrics(one_rank)[0]["loss"])


def test_pretraining_on_any_world_size_makes_a_teacher(ranks, tmp_path, idx_folder):
    overrides = ["task=pretrain", f"task.data={idx_folder}", f"eval.data={idx_folder}"]
    overrides += ["task.steps=5", "task.batch_size=17", "log_every=1", "precision=fp64"]
    train(tmp_path / "one", *overrides)
    ranks.run(train, tmp_path / "three", *overrides)
    same_job(tmp_path / "three", tmp_path / "one")
    control = ["task.control=real", f"task.data={idx_folder}", f"eval.data={idx_folder}"]
    weights = f"model.weights={tmp_path}/one/model.safetensors"
    train(tmp_path / "real", *SMALL, *control, weights)
    assert summary(tmp_path / "real")["teacher_accuracy"] == summary(tmp_path / "one")["accuracy"]
    assert summary(tmp_path / "real")["control"] == "real"


@pytest.mark.parametrize("name", sorted(p.stem for p in conf_folder().glob("experiment/*")))
@pytest.mark.filterwarnings("ignore:all running statistics")
def test_every_experiment_runs_two_steps(tmp_path, name):
    settings, small = composed(f"experiment={name}"), ["task.steps=2", "task.batch_size=2"]
    if settings.model.source == "timm":
        pytest.importorskip("timm")
        small += ["model.input_size=[3,32,32]"]
    if settings.model.source != "auto":
        small += ["model.pretrained=false"]
    if settings.task.name == "distill":
        small += ["synthesis.batch_size=2", "synthesis.steps=1", "synthesis.warmup_rounds=0"]
    train(tmp_path, f"experiment={name}", *small, "task.images=2", "precision=fp32")
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2]
