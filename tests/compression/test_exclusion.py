"""Layers that are kept out of quantization and pruning."""

import numpy as np
import onnx
import pytest
import torch

from deepinv.compression.exclusion import excluded_names
from deepinv.compression.image_providers import NoiseImages
from deepinv.compression.post_training import PostTrainingQuantization
from deepinv.compression.pruning.pruner import Pruner
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import find_layers
from deepinv.errors import UserError
from deepinv.evaluation.cost import count_macs
from deepinv.execution.progress import Silent
from deepinv.models import fashion
from deepinv.models.onnx.runtime import Level, open_session
from deepinv.models.sources.metadata import NetworkInfo
from deepinv.models.weights.channel_plan import apply_plan
from deepinv.models.wrapping import wrap
from deepinv.modules.copies import faithful_copy
from deepinv.options import ModelOptions
from tests.commands import cpu_context, planned, views
from tests.compression.quantization.graphs import GRAPHS, error, fit, sources
from tests.reference import trained

NAMES = ["stem", "layer2.0.conv", "layer2.1", "layer20", "head", "head#2", "/a/b/Conv", "x[0]"]


@pytest.mark.parametrize(
    ("glob", "covered"),
    [
        ("layer2.*", "layer2.0.conv layer2.1"),
        ("layer2", "layer2.0.conv layer2.1"),
        ("layer?.[0]", "layer2.0.conv"),
        ("head", "head head#2"),
        ("/a", "/a/b/Conv"),
        ("x[0]", "x[0]"),
    ],
)
def test_a_name_covers_what_lies_under_it(glob, covered):
    assert excluded_names([glob], NAMES) == set(covered.split())


def test_a_glob_that_matches_nothing_is_answered_with_real_names():
    with pytest.raises(UserError, match=r"exclude has heat, .* such as head, .*stem"):
        excluded_names(["stem", "heat"], NAMES)


def check_in_float(file, original, names, folder):
    """They have their own weights, and no quantizer before them, even after ONNX Runtime's work."""
    open_session(file, Level.ORT_ENABLE_BASIC, save_as=folder / "fused.onnx")
    before = Graph.of(original)
    weights = {one.name: one.weight for one in find_layers(before)}
    for graph in map(Graph.of, (onnx.load_from_string(file), onnx.load(folder / "fused.onnx"))):
        layers = {layer.name: layer for layer in find_layers(graph)}
        for name in names:
            np.testing.assert_array_equal(layers[name].weight, weights[name])
            assert "DequantizeLinear" not in sources(graph, name)


@pytest.mark.parametrize("target", ["generic", "tensorrt"])
@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("residual", "b"),
        ("residual", "a c y"),
        ("residual", "d"),
        ("mobile", "b g d"),
        ("transformer", "k d"),
        ("awkward", "d"),
    ],
)
def test_excluded_nodes_stay_in_float(name, nodes, target, tmp_path):
    model, nodes = GRAPHS[name](), nodes.split()
    result = fit(model, target=target, exclude=nodes)
    check_in_float(result.file, model, nodes, tmp_path)
    assert list(result.layer_bits.values()).count(32) == len(nodes)
    assert set(nodes) <= result.float_operators.keys()
    assert 0 < error(result.file, model) < 0.07


def test_a_node_without_weights_reads_floats_and_some_layer_must_be_left():
    graph = Graph.of(onnx.load_from_string(fit(GRAPHS["residual"](), exclude=["s"]).file))
    assert sources(graph, "s") == ["Conv", "MaxPool"]
    with pytest.raises(UserError, match="exclude leaves no layer"):
        fit(GRAPHS["residual"](), exclude=["*"])


def wrapped(network, size=(3, 16, 16)):
    info = NetworkInfo(trained(network).float(), size, [0.5], [0.25])
    return wrap("model", info, ModelOptions(), cpu_context()).eval().requires_grad_(False)


def small_resnet():
    resnet = pytest.importorskip("timm.models.resnet")
    sizes = {"layers": (1, 1, 1, 1), "channels": (16, 16, 16, 16), "num_classes": 3}
    return wrapped(resnet.ResNet(resnet.BasicBlock, **sizes))


def small_vit():
    vit = pytest.importorskip("torchvision.models.vision_transformer")
    return wrapped(vit.VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "exclude", "count"),
    [
        (small_resnet, ["layer2.*", "fc"], 4),
        (small_vit, ["*.self_attention", "*.mlp.3"], 3),
        (lambda: fashion.build("teacher").eval(), ["stage2", "linear5"], 2),
    ],
)
def test_quantization_finds_modules_by_their_own_names(build, exclude, count):
    model, context = build(), cpu_context()
    plan = planned("task=quantize")
    method = PostTrainingQuantization(model, plan.task, context, exclude=exclude)
    quantized, figures = method.fit(NoiseImages(model, context, is_pink=True).sample, Silent())
    graph = Graph.of(onnx.load_from_string(quantized.file))
    in_float = [one.name.partition("network.")[2] for one in find_layers(graph)]
    assert len(excluded_names(exclude, in_float)) == count, in_float
    assert not any(name in figures["layer_errors"] for name in excluded_names(exclude, in_float))
    assert list(figures["layer_bits"].values()).count(8) >= 2


@pytest.mark.parametrize("exclude", [["layer2.*", "fc"], ["layer3.0.bn2"], ["layer1.0.conv1"]])
def test_pruning_leaves_excluded_modules_as_they_are(exclude):
    teacher, images = small_resnet(), torch.rand(16, 3, 16, 16)
    student, pruner = (
        faithful_copy(teacher),
        Pruner(teacher, 0.03, images[:2], cpu_context().world, exclude),
    )
    plan = pruner.survey(views(images), views(images.flip(3)), Silent()).plan(0.03)
    apply_plan(student.network, plan)
    for refit in pruner.refits(student, plan, views(images)):
        refit()
    before, after = teacher.network.state_dict(), student.network.state_dict()
    kept = excluded_names(exclude, list(before))
    assert all(torch.equal(after[name], before[name]) for name in kept)
    assert {name.rpartition(".")[0] for name in kept} <= set(pruner.fixed_layers(plan))
    assert count_macs(student, images) <= 0.97 * count_macs(teacher, images)


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (["layer9"], "exclude has layer9, .* conv1"),
        (["layer*"], "at most 0.0 .* exclude keeps layer"),
    ],
)
def test_pruning_refuses_at_once(exclude, message):
    with pytest.raises(UserError, match=message):
        Pruner(small_resnet(), 0.3, torch.rand(2, 3, 16, 16), cpu_context().world, exclude)
