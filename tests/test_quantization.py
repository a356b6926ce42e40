"""``task=quantize``, and the rounding underneath."""

import copy
import random

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.data.idx import read_idx
from deepinv.distributed.group import Group
from deepinv.errors import JobError
from deepinv.fitting.views import Views
from deepinv.models import fashion
from deepinv.quantization import qdq
from deepinv.quantization.graph import Runner, export_graph
from deepinv.quantization.rounding import choose_grid, round_weights
from deepinv.quantization.stream import Stream
from deepinv.quantization.weights import find_layers
from tests.jobs import cpu_context, summary, train, views
from tests.reference import close, randn, relative_error, trained

QUANTIZE = ["task=quantize", "task.images=20", "task.steps=30", "precision=fp32"]


def slowly_rounded(matrix, gram, grid, count):
    """After each column, solve again for all that are still free."""
    order = gram.diagonal(dim1=1, dim2=2).sum(0)[:count].argsort(descending=True).tolist()
    result, free = matrix.clone(), list(range(matrix.shape[-1]))
    for done, column in enumerate(order, start=1):
        result[..., column, None] = grid.nearest(result[..., column, None])
        free.remove(column)
        pull = (matrix - result)[..., order[:done]] @ gram[:, order[:done]][:, :, free]
        result[..., free] = matrix[..., free] + pull @ gram[:, free][:, :, free].inverse()
    return result


@pytest.mark.parametrize("seed", range(8))
def test_rounding_is_the_slow_greedy_solution_and_beats_the_nearest(seed):
    draw = random.Random(seed)
    groups, count, bits = draw.randint(1, 3), [9, 140][seed % 2], draw.choice([4, 8])
    width = count + draw.randint(0, 1)
    x = randn(groups, 400, width, seed=seed) + 2 * randn(groups, 400, 1, seed=9)
    matrix, gram = randn(groups, 5, width, seed=seed + 1), x.mT @ x
    grid = choose_grid(matrix[..., :count], torch.ones(()), bits, torch.tensor(1e-12))
    rounded = round_weights(matrix, gram, grid, count)
    close(rounded, slowly_rounded(matrix, gram, grid, count), 1e-8)
    nearest = torch.cat((grid.nearest(matrix[..., :count]), matrix[..., count:]), -1)
    assert ((rounded - matrix) @ x.mT).norm() < ((nearest - matrix) @ x.mT).norm()


class Awkward(nn.Module):
    """Uneven padding, groups, a dead filter, a layer used twice, tokens, and odd operators."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 8, (3, 2), (2, 1), (1, 0)), nn.BatchNorm2d(8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False)
        self.twice, self.up = nn.Conv2d(8, 8, 1, groups=2), nn.ConvTranspose2d(8, 6, 2, 2)
        self.tokens, self.head = nn.Linear(6, 7), nn.Linear(7, 3)

    def forward(self, x):
        x = self.depthwise(F.silu(self.norm(self.stem(x))))
        x = self.up(x + self.twice(self.twice(x).relu()))
        return self.head(self.tokens(x.flatten(2).mT).erf().mean(1))


@pytest.fixture(scope="module")
def awkward():
    model = trained(Awkward()).float().eval().requires_grad_(False)
    model.norm.weight[0], model.norm.bias[0] = 1e-12, 2
    images = randn(64, 2, 7, 9).float()
    return model, export_graph(model, images[:3]), images


def test_the_layers_of_a_graph_are_matrix_products(awkward):
    _, graph, images = copy.deepcopy(awkward)
    layers = list(find_layers(graph))
    assert [layer.node.op_type for layer in layers] == ["Conv"] * 4 + ["MatMul", "Gemm"]
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    stream = Stream(graph, views(images))
    for layer in layers:
        ((x, y),) = stream.through(layer.node.output[0], 1)
        patches = layer.geometry.patches(x, layer.bias is not None)
        close(patches @ layer.matrix().mT, layer.geometry.rows(y), 1e-4)
    close(y, awkward[0](images), 1e-4)


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.02), (4, 0.1)])
def test_an_awkward_model(awkward, tmp_path, bits, limit):
    model, graph, images = awkward
    result = qdq.quantize(
        graph,
        bits,
        Views(lambda part: images[part.start % 64 :][:16], 16, Group()),
        [images],
        cpu_context().world,
    )
    assert list(result.bits.values()) == [8, bits, bits, bits, bits, 8]
    assert {"Erf", "Sigmoid"} <= set(result.in_float.values())
    assert not {"Conv", "ConvTranspose", "Gemm", "MatMul"} & set(result.in_float.values())
    fresh = randn(43, 2, 7, 9, seed=1).float()
    assert qdq.write(result, tmp_path / "a.onnx", fresh, model(fresh)) < limit
    assert relative_error(Runner(result.file)(fresh), model(fresh)) < limit


def test_a_file_that_differs_from_the_model_is_no_success(awkward, tmp_path, monkeypatch):
    model, graph, images = awkward
    other = export_graph(trained(Awkward(), seed=1), images[:3]).SerializeToString()
    monkeypatch.setattr(type(tmp_path), "read_bytes", lambda _: other)
    with pytest.raises(JobError, match="differs from the model in memory"):
        qdq.write(
            qdq.Quantized(graph.SerializeToString(), {}, {}), tmp_path / "a", images, model(images)
        )


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantize")
    train(folder, *QUANTIZE, "task.weight_bits=4", report=True)
    return folder


def test_the_file_is_packed_and_scores_what_the_summary_says(four_bits):
    figures, model = summary(four_bits), onnx.load(four_bits / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    weights = [one for one in model.graph.initializer if len(one.dims) > 1 and one.dims[0] > 1]
    kinds = sorted(onnx.TensorProto.DataType.Name(one.data_type) for one in weights)
    assert kinds == ["UINT4"] * 4 + ["UINT8"] * 2
    assert (
        (four_bits / "model.onnx").stat().st_size == figures["bytes"] < 0.75 * figures["parameters"]
    )
    assert "BatchNormalization" in figures["float_operators"].values()
    assert "BatchNormalization" in (four_bits / "report.html").read_text()
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    session = onnxruntime.InferenceSession(four_bits / "model.onnx")
    logits = session.run(["logits"], {"images": (images / 255).numpy()})[0]
    assert (logits.argmax(1) == labels.numpy()).sum() / 10 == pytest.approx(figures["accuracy"])
    assert figures["accuracy"] > figures["float_accuracy"] - 2


def test_three_ranks_with_controls(ranks, four_bits, tmp_path):
    ranks.run(train, tmp_path, *QUANTIZE, "task.weight_bits=4", "controls=true")
    figures = summary(tmp_path)
    assert figures["accuracy"] == pytest.approx(summary(four_bits)["accuracy"], abs=1.5)
    assert figures["eval_images"] == 1000
    scored = {name: one["eval_images"] for name, one in figures["controls"].items()}
    assert scored == {"synthetic": 980, "noise": 980, "real": 980}
    assert len({path.read_bytes() for path in tmp_path.rglob("model.onnx")}) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("task.weight_bits=3", "task.weight_bits=3: .*4 or 8"),
        ("task.activation_bits=4", "task.activation_bits=4: .*8"),
        ("task.control=real", "task.data=null"),
    ],
)
def test_a_bad_setting(refused, change, message):
    refused(message, *QUANTIZE, change)


class Branching(nn.Sequential):
    def __init__(self):
        super().__init__(*trained(fashion.build("student").network))

    def forward(self, x):
        return super().forward(x if x.sum().item() > 0 else -x)


def test_a_model_that_cannot_be_exported_is_refused_before_synthesis(refused, tmp_path):
    model = ["model.source=custom", "model.factory=tests.test_quantization:Branching"]
    fed = ["model.input_size=[1,28,28]", "model.mean=[0]", "model.std=[1]"]
    refused("cannot be exported to ONNX", *QUANTIZE, *model, *fed)
    with pytest.raises(SystemExit):
        train(tmp_path, "student=pruned", *model, *fed, export=True)
    assert not list(tmp_path.iterdir())
