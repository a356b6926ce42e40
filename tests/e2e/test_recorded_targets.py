"""Jobs that take a file of statistics, and the inspection that makes one or finds drift."""

import numpy as np
import pytest
import torch
from PIL import Image

import deepinv
from tests import kinds, resuming
from tests.commands import metrics, save, summary, train
from tests.reference import close, randn

MODEL = ["model=custom", "model.factory=tests.kinds:build", *kinds.OVERRIDES, "precision=fp64"]
WHERE = {"layers": ["body.[03]"], "at": "output"}
DRIFT = ["task=inspect", *MODEL, "task.window=4", "task.batch_size=5"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, draw = tmp_path_factory.mktemp("drift"), np.random.default_rng(0)
    for name, count, top in (("trusted", 40, 256), ("same", 13, 256), ("dark", 13, 150)):
        for index in range(count):
            pixels = draw.integers(top, size=(8, 12, 3), dtype=np.uint8)
            save(root / name / str(index % 3) / f"{index}.png", Image.fromarray(pixels))
    return root


def dark_and_bright(model):
    """Class 0 is dark and class 1 bright. The model's two other classes are not in the data."""
    labels = torch.arange(16) % 2
    images = 0.2 + 0.6 * labels.view(-1, 1, 1, 1) + 0.05 * randn(16, 3, 8, 12)
    loader = [((images - 0.5) / 0.25, labels)]
    return deepinv.record_statistics(model, loader, by_class=True, sync=False, **WHERE)


def test_synthesis_aims_each_image_at_its_class():
    model = kinds.build(norm="group").double()
    options = {"targets": dark_and_bright(model), "terms": {"class": 0}, "progress": False}
    images, _ = deepinv.invert(model, 3, classes=[0, 1, 2], steps=40, **options, **kinds.FED)
    assert images[0].mean() < 0.35 and images[1].mean() > 0.65


def check_any_split(path, expected):
    options = {"statistics_targets": path, "carry": 0.9, "micro_batch": 1, "progress": False}
    model = kinds.build().double()
    images, _ = deepinv.invert(model, 8, batch_size=4, steps=2, **options, **kinds.FED)
    close(images, expected, 1e-7)


def test_a_file_with_classes_on_ranks_in_parts_and_beside_a_prior(ranks, tmp_path):
    model, path = kinds.build().double(), tmp_path / "statistics.safetensors"
    dark_and_bright(model).save(path)
    options = {"statistics_targets": path, "carry": 0.9, "progress": False}
    expected, _ = deepinv.invert(model, 8, batch_size=4, steps=2, **options, **kinds.FED)
    ranks.run(check_any_split, path, expected)
    prior = [word.replace("model", "prior") for word in MODEL[:-1]]
    job = ["task=invert", *MODEL, *prior, f"statistics.targets={path}", "statistics.carry=0.5"]
    job += ["task.steps=2", "task.images=4", "task.batch_size=2"]
    train(tmp_path / "whole", *job)
    gaps = list(summary(tmp_path / "whole")["gaps"])
    assert gaps[:2] == ["body.0", "body.3"] and len(gaps) == 4
    assert not resuming.cut_off(tmp_path / "cut", job, 3)
    train(tmp_path / "cut", *job)
    assert resuming.results(tmp_path / "cut") == resuming.results(tmp_path / "whole")


@pytest.mark.parametrize(
    "task",
    ["calibrate task.images=2", "quantize task.images=2", "prune task.images=4 synthesis.steps=1"],
)
def test_the_other_jobs_take_the_file(task, tmp_path):
    dark_and_bright(kinds.build().double()).save(path := tmp_path / "statistics.safetensors")
    job = [*f"task={task}".split(), "task.steps=1", "task.batch_size=2", *MODEL[:-1]]
    train(tmp_path / "run", *job, f"statistics.targets={path}")
    assert summary(tmp_path / "run")["targets"] == "measured"
    assert any("gap/body.0" in row for row in metrics(tmp_path / "run"))


def test_targets_of_another_model_are_refused(refused, tmp_path):
    x, path = torch.rand(2, 3, 8, 12), tmp_path / "statistics.safetensors"
    targets = deepinv.record_statistics(kinds.build(width=5), [x], layers="body.2", progress=False)
    job = "task=invert", *MODEL, f"statistics.targets={path}"
    targets.save(path)
    refused("statistics.targets: .*other weights.*'body.0.weight'", *job)
    targets.for_any_model().save(path)
    refused("statistics.targets: .*'body.2' has 8 channels", *job)


def test_an_inspection_finds_drift(folders, tmp_path, server):
    job = [*DRIFT, f"task.reference={folders}/trusted"]
    train(tmp_path / "same", *job, f"task.data={folders}/same")
    assert summary(tmp_path / "same")["verdict"] == "steady"
    train(
        run := tmp_path / "dark", *job, f"task.data={folders}/dark", "wandb.mode=auto", report=True
    )
    found = summary(run)["drift"]
    assert (summary(run)["verdict"], found["alarms"]) == ("drifted", 3)
    assert set(found["layers"]) == {"body.1", "body.4"}
    assert [row["drift/score"] for row in metrics(run)] == found["scores"]
    (sent,) = server.runs.values()
    assert [row["drift/score"] for row in sent.rows] == pytest.approx(found["scores"])
    assert "drift" in sent.rows[-1] and "<h2>Drift" in (run / "report.html").read_text()


def test_an_inspection_by_class_resumes_on_other_ranks(folders, ranks, tmp_path):
    job = [*DRIFT, f"task.reference={folders}/trusted", f"task.data={folders}/dark"]
    job += ["task.by_class=true", "task.layers=[body.0,body.2]", "task.at=output"]
    assert not resuming.cut_off(tmp_path / "cut", job, 1)
    ranks.run(train, tmp_path / "cut", *job)
    train(tmp_path / "whole", *job)
    close(*(summary(tmp_path / name)["drift"]["scores"] for name in ("cut", "whole")))
    paths = sorted(folders.glob("dark/*/*.png"))
    pixels = torch.tensor(np.stack([np.array(Image.open(path)) for path in paths])).movedim(-1, 1)
    loader = [((pixels.double() / 255 - 0.5) / 0.25, [int(path.parent.name) for path in paths])]
    expected = deepinv.record_statistics(
        kinds.build().double(), loader, layers="body.[02]", at="output", by_class=True
    )
    found = deepinv.load_statistics(tmp_path / "cut")
    close((dict(found), found.classes), (dict(expected), expected.classes))
    assert found.at == "output"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.window=11"], "task.reference: .*40 samples.*at least 44"),
        (["task.layers=[head]"], "task.layers: .*none matches 'head'"),
    ],
)
def test_bad_inspections(overrides, message, folders, refused):
    given = f"task.reference={folders}/trusted", f"task.data={folders}/same"
    refused(message, *DRIFT[:-2], *given, *overrides)
