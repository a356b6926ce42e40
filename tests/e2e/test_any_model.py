"""Every job on every kind of model, on one and on three ranks."""

import onnx
import pytest
import torch
import torch.distributed as dist
from PIL import Image

import deepinv
from deepinv import load_statistics
from deepinv.models.onnx.runtime import OnnxModule
from deepinv.modules.outputs import all_values
from tests import kinds, reference
from tests.commands import metrics, no_exports, summary, train
from tests.reference import close, relative_error
from tests.vendor import vendor_file

ROUNDS = {"steps": 4, "batch_size": 5, "synthesis_steps": 2, "synthesis_batch_size": 4}
SHORT = ["task.images=5", "task.steps=3"]
TRANSFORMER = ["model=custom", "model.factory=tests.kinds:transformer", *kinds.OVERRIDES]


def model_of(kind):
    form, output = kinds.KINDS[kind]
    return [
        "model=custom",
        "model.factory=tests.kinds:build",
        f"+model.options.form={form}",
        f"model.output={output}",
        *kinds.OVERRIDES,
    ]


@pytest.fixture
def scenes(tmp_path):
    """Unlabelled images of another size."""
    (folder := tmp_path / "scenes").mkdir()
    for index in range(7):
        pixels = torch.randint(256, (10, 10, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / f"{index}.png")
    return folder


def check_kind(kind, scenes):
    """On several ranks, each job is also run by this rank alone, and must give the same."""
    form, output = kinds.KINDS[kind]
    model, x = (
        kinds.build(form),
        torch.rand(4, 3, 8, 12, generator=torch.Generator().manual_seed(0)),
    )
    common = {**kinds.FED, "output": output, "precision": "fp64", "progress": False}
    scored = {**common, "eval_data": scenes, "eval_holdout": 2}
    jobs = [
        lambda **more: deepinv.prune(model, images=4, **ROUNDS, **scored, **more),
        lambda **more: deepinv.distill(model, kinds.build(form, 4), **ROUNDS, **scored, **more),
    ]
    close(*(deepinv.invert(model, 2, steps=3, **common, sync=sync) for sync in (True, False)), 1e-7)
    with no_exports():
        for job in jobs:
            result = job()
            assert result.summary["output"] == kind
            assert result.summary["macs"] < 0.71 * result.summary["teacher_macs"]
            low, high = result.summary["real_fidelity_interval"]
            assert low <= result.summary["real_fidelity"] <= high
            if dist.is_initialized():
                alone = job(sync=False)
                close(result.model(x.double()), alone.model(x.double()), 1e-5)
                close(result.summary["real_fidelity"], alone.summary["real_fidelity"], 1e-4)
    result = deepinv.quantize(model, images=8, steps=3, **scored)
    assert result.summary["real_fidelity"] > 85
    assert result.summary["accuracy"] is None


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_the_functions(kind, ranks, scenes):
    check_kind(kind, scenes)
    ranks.run(check_kind, kind, scenes)


@pytest.mark.parametrize("kind", ["segmentation", "raw"])
def test_the_commands(kind, scenes, tmp_path, capsys):
    for task in ("invert", "calibrate"):
        train(
            tmp_path / task,
            f"task={task}",
            *SHORT,
            *model_of(kind),
            f"eval.data={scenes}",
            report=True,
        )
        assert len(list((tmp_path / task / "images").rglob("*.png"))) == 5
    assert f"output read as {kind}" in capsys.readouterr().out
    train(
        tmp_path / "seen",
        "task=inspect",
        *model_of(kind),
        f"task.data={scenes}",
        "model.resize=stretch",
    )
    assert summary(tmp_path / "seen")["gap"] > 0
    images = ["synthesis=folder", f"synthesis.data={tmp_path}/invert"]
    train(tmp_path / "cut", "student=pruned", "task.steps=2", *images, *model_of(kind), export=True)
    program = torch.export.load(tmp_path / "cut/student.pt2").module()
    assert all_values(program(torch.rand(2, 3, 8, 12))).isfinite().all()


def test_a_quantized_model_answers_in_the_form_of_its_original_and_takes_rgb(scenes):
    network, seen = kinds.build("boxes"), []

    def metric(model, folder):
        seen.append((folder, model(x)))
        return seen[-1][1]["boxes"].mean()

    x = torch.rand(3, 3, 8, 12)
    fed = {
        "input_size": (3, 8, 12),
        "mean": [100, 120, 140],
        "std": 60,
        "scale": 255,
        "channel_order": "BGR",
    }
    result = deepinv.quantize(
        network,
        **fed,
        images=torch.rand(64, 3, 8, 12),
        eval_holdout=0,
        eval_data=scenes,
        eval_metric=metric,
    )
    boxes = network((255 * x.flip(1) - torch.tensor(fed["mean"]).view(3, 1, 1)) / 60)["boxes"]
    assert [folder for folder, _ in seen] == [scenes] * 2
    close(seen[0][1]["boxes"], boxes, 1e-5)
    assert relative_error(OnnxModule(result.model.file)(x)[0], boxes) < 0.03
    assert [one.name for one in onnx.load_from_string(result.model.file).graph.output] == [
        "boxes",
        "more.0",
    ]
    close(
        [result.summary[key] for key in ("float_metric", "metric")],
        [one["boxes"].mean().item() for _, one in seen],
    )


@no_exports()
def test_a_transformer(ranks, tmp_path):
    model = kinds.transformer()
    images, labels = deepinv.invert(model, 8, **kinds.FED, steps=60)
    assert (model((images - 0.5) / 0.25).argmax(1) == labels).sum() >= 6
    pruned = deepinv.prune(
        model, **kinds.FED, ratio=0.2, images=images, steps=2, eval_holdout=0
    ).model
    assert pruned.network.mlp[1].out_features == pruned.network.mlp[3].in_features < 32
    overrides = [
        "task=invert",
        *SHORT,
        *TRANSFORMER,
        "precision=fp64",
        "prior=custom",
        "prior.factory=tests.kinds:build",
        "log_every=1",
    ]
    train(tmp_path / "one", *overrides)
    ranks.run(train, tmp_path / "three", *overrides, "task.micro_batch=1")
    close(*([row["loss"] for row in metrics(tmp_path / run)] for run in ("one", "three")), 1e-8)
    assert list(summary(tmp_path / "one")["gaps"]) == [
        f"prior.model.network.body.{i}" for i in (1, 4)
    ]


@pytest.mark.parametrize("factory", ["transformer", "build +model.options.norm=group"])
def test_an_owner_hands_over_moments_in_place_of_data(factory, scenes, tmp_path):
    model = [*TRANSFORMER, *f"model.factory=tests.kinds:{factory}".split()]
    train(tmp_path / "seen", "task=inspect", *model, f"task.data={scenes}", report=True)
    moments = load_statistics(tmp_path / "seen")
    assert len(moments) == 2 and summary(tmp_path / "seen")["gap"] is None
    aim = f"statistics.targets={tmp_path}/seen"
    train(tmp_path / "again", "task=inspect", *model, f"task.data={scenes}", aim)
    assert summary(tmp_path / "again")["gap"] < 1e-3
    train(tmp_path / "made", "task=invert", *SHORT, *model, aim)
    assert summary(tmp_path / "made")["gaps"].keys() == moments.keys()


def test_the_moments_at_a_layer_norm_and_their_gradient():
    layer, x = torch.nn.LayerNorm(4).double(), reference.randn(4, 4, 4).requires_grad_()
    target = deepinv.Moments(1, torch.zeros(4), torch.ones(4))
    with deepinv.FeatureStatistics(layer, targets={"": target}) as stats:
        layer(x)
    expected = reference.divergence("kl", *reference.moments(x.mT)[1:], *target[1:], layer.eps)
    close(stats.loss(), expected)
    close(*(reference.gradients(one, [x]) for one in (stats.loss(), expected)))


def test_a_term_reads_inner_features():
    def silence(batch):
        return batch.features["mlp.2"].square().mean((1, 2))

    silence.layers, model, energies = ["mlp.[2]"], kinds.transformer(), []
    for weight in (0, 1e4):
        images = deepinv.invert(
            model, 4, **kinds.FED, steps=20, micro_batch=3, terms={"quiet": (weight, silence)}
        )[0]
        with model.mlp[2].register_forward_hook(
            lambda _, __, y: energies.append(y.square().mean())
        ):
            model((images - 0.5) / 0.25)
    assert energies[1] < 0.9 * energies[0]
    assert not model.mlp[2]._forward_hooks


def test_a_model_with_neither_statistics_nor_classes(refused, tmp_path):
    model = [*model_of("raw"), "+model.options.norm=group"]
    refused("neither BatchNorm statistics nor classes.*prior=", "task=invert", *model)
    train(tmp_path / "noise", "task=calibrate", *SHORT, *model, report=True)
    train(
        tmp_path / "prior",
        "task=calibrate",
        *SHORT,
        *model,
        "prior=custom",
        "prior.factory=tests.kinds:build",
    )
    assert summary(tmp_path / "noise")["image_source"] == "drawn shapes and strokes"
    assert "prior" in summary(tmp_path / "prior")["image_source"]


@pytest.mark.parametrize(("opset", "changes"), [(9, {}), (21, {"folded": True, "nhwc": True})])
def test_an_onnx_file_is_quantized_to_a_drop_in(tmp_path, opset, changes):
    pytest.importorskip("onnx2torch")
    path = vendor_file(tmp_path, opset, **changes)
    model = [
        "model=onnx",
        f"model.weights={path}",
        "model.mean=[128]",
        "model.std=[64]",
        "model.scale=255",
    ]
    train(tmp_path / "run", "task=quantize", "task.images=16", "task.steps=10", *model)
    expected = "classes" if changes else "statistics"
    assert summary(tmp_path / "run")["image_source"] == f"the model's {expected}"
    before, after = (onnx.load(one).graph for one in (path, tmp_path / "run/model.onnx"))
    assert (list(after.input), list(after.output)) == (before.input[:1], list(before.output))
    x = 0.4 * torch.randn(
        4, *[axis.dim_value for axis in after.input[0].type.tensor_type.shape.dim][1:]
    )
    quantized, original = (
        OnnxModule(one.read_bytes())(x) for one in (tmp_path / "run/model.onnx", path)
    )
    assert relative_error(all_values(quantized), all_values(original)) < 0.05
