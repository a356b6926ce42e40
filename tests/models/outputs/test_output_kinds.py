"""Each kind of output: how it is found, and its losses and fidelity against plain formulas."""

import sys

import pytest
import torch
from torch import nn

import deepinv
from deepinv.models import outputs
from deepinv.models.outputs.channels import Channels
from deepinv.models.outputs.embedding import Embedding
from deepinv.models.outputs.image import Picture
from deepinv.models.outputs.multilabel import Multilabel
from deepinv.models.outputs.raw import Raw
from deepinv.models.outputs.segmentation import Segmentation
from deepinv.models.outputs.sequence import Text
from deepinv.models.sources.metadata import network_info
from tests import kinds
from tests.commands import built_model, no_exports
from tests.kinds import wrapped
from tests.reference import close, gradients, randn


@pytest.mark.parametrize(
    ("form", "kind", "classes"),
    [
        ("logits", "classification", 4),
        ("chances", "multilabel", 4),
        ("single", "regression", 1),  # it stays near 0.4
        ("pixels", "segmentation", 4),
        ("mask", "segmentation", 2),
        ("pooled", "embedding", 1),
        ("boxes", "raw", 1),
    ],
)
def test_the_kind_is_found(form, kind, classes, capsys):
    model = wrapped(kinds.build(form))
    assert (model.kind.name, len(model.classes)) == (kind, classes)
    assert not capsys.readouterr().err


def test_a_last_sigmoid_is_undone_and_small_logits_are_not_taken_for_one():
    x, plain = torch.rand(5, 3, 8, 12), wrapped(kinds.build())
    for output in ("auto", "classification"):
        close(wrapped(kinds.build("chances"), output=output)(x), plain(x), 1e-4)
    small = nn.Sequential(kinds.build(), nn.Hardtanh(0.1, 0.9))
    close(wrapped(small, output="multilabel")(x), small((x - 0.5) / 0.25), 0)


def test_an_unknown_kind_is_refused(refused):
    refused("model.output=boxes: choose auto, classification, detection", "model.output=Boxes")


TOY_KIND = """
import torch
from deepinv.models.outputs.kind import OutputKind

class Angles(OutputKind):
    name, passing_fidelity, tensor_names = "angles", 12.5, ("radians",)

    @classmethod
    def recognises(cls, output, images):
        return isinstance(output, dict) and "radians" in output

    def distillation_loss(self, student, teacher, temperature):
        return (1 - (student - teacher).cos()).sum(1)

    def agreement(self, output, reference):
        near = (output - reference).cos() > 0.9
        return torch.stack((near.sum(1), torch.ones_like(near).sum(1)), 1)
"""


@no_exports()
def test_a_new_kind_takes_one_file(tmp_path, monkeypatch, request):
    (tmp_path / "angles.py").write_text(TOY_KIND)
    monkeypatch.setattr(outputs, "__path__", [*outputs.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{outputs.__name__}.angles"))
    teacher, student = (kinds.Ending(lambda a, _: {"radians": a}, 8, seed) for seed in (0, 1))
    assert wrapped(teacher, output="angles").kind.name == "angles"
    short = {"steps": 30, "lr": 0.05, "batch_size": 8, "images": 8, "synthesis_steps": 2}
    result = deepinv.distill(teacher, student, **kinds.FED, **short, eval_holdout=2, progress=False)
    assert result.summary["output"] == "angles"
    x = torch.rand(5, 3, 8, 12)
    expected = teacher((x - 0.5) / 0.25)["radians"]
    before, after = (
        (1 - (one["radians"] - expected).cos()).mean()
        for one in (student((x - 0.5) / 0.25), result.model(x))
    )
    assert after < before / 2


@pytest.mark.slow
def test_a_timm_model_without_its_classifier_is_an_embedding():
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=0)
    assert network_info(network).output == "embedding"
    network.fc = nn.Linear(network.num_features, 5)
    assert network_info(network).output == "auto"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "kind"),
    [
        ("multi_label_classification", "multilabel"),
        ("regression", "regression"),
        (None, "classification"),
    ],
)
def test_a_hugging_face_model_is_read_as_it_was_trained(problem, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, problem_type=problem)
    network = transformers.ResNetForImageClassification(config)
    fed = {"input_size": (3, 8, 8), "mean": [0.5], "std": [0.25]}
    assert wrapped(network, network_info(network), **fed).kind.name == kind


def test_outputs_of_no_fixed_shape_are_refused():
    with pytest.raises(ValueError, match="non-maximum suppression"):
        wrapped(kinds.build("filtered"))


def test_bgr_from_0_to_255():
    network, x = kinds.build(), torch.rand(2, 3, 8, 12)
    mean, std = [103.5, 116.3, 123.7], [1.0, 2.0, 3.0]
    model = wrapped(network, mean=mean, std=std, channel_order="bgr", scale=255)
    fed = (255 * x.flip(1) - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    close(model(x), network(fed), 1e-3)
    with pytest.raises(ValueError, match="scale=255"):
        wrapped(network, mean=mean, std=std)


def slow_divergence(student, teacher):
    p, q = (teacher / 2).softmax(1), (student / 2).softmax(1)
    return 4 * (p * (p / q).log()).sum(1)


def binary(x):
    return torch.stack((0 * x, x), 1)


@pytest.mark.parametrize(
    ("kind", "shape", "expected"),
    [
        (Segmentation(), (3, 4, 2, 5), lambda x, y: slow_divergence(x, y).mean((1, 2))),
        (
            Segmentation(),
            (3, 1, 2, 5),
            lambda x, y: slow_divergence(binary(x), binary(y)).mean((1, 2, 3)),
        ),
        (Multilabel(), (3, 4), lambda x, y: slow_divergence(binary(x), binary(y)).sum(1)),
        (Embedding(), (3, 4), lambda x, y: 30 * ((x - y).norm(dim=1) / y.norm(dim=1)) ** 2),
        (
            Raw({0: Channels(1, torch.full([4], 2.0), torch.zeros(4).bool())}),
            (3, 4, 5),
            lambda x, y: 15 * ((x - y) ** 2).mean((1, 2)),
        ),
    ],
)
def test_the_distillation_loss_and_its_gradient(kind, shape, expected):
    x, y = randn(*shape).requires_grad_(), randn(*shape, seed=1)
    close(kind.distillation_loss(x, y, 2.0), expected(x, y))
    close(
        gradients(kind.distillation_loss(x, y, 2.0).sum(), [x]),
        gradients(expected(x, y).sum(), [x]),
    )


@pytest.mark.parametrize(
    ("kind", "output", "reference", "expected"),
    [
        (Segmentation(), [[[[1, -1, *[-1] * 38]]]], [[[[1, 1, *[-1] * 38]]]], 50),
        (Segmentation(), [[[[-1] * 20]]], [[[[1, *[-1] * 19]]]], 0),  # though 95% of pixels agree
        (Picture(), [[0.51, 0.49]], [[0.5, 0.5]], 40),
        (
            Text(),
            [[[0, 1], [0, 1], [1, 0]], [[0, 1], [1, 0], [0, 1]]],
            [[[1, 0], [0, 1], [1, 0]]] * 2,
            50,
        ),
        (Multilabel(), [[1, 1, -1, -1], [-1] * 4], [[1, -1, -1, -1], [-1] * 4], 50),
        (Multilabel(), [[1], [-1], [-1], [-1]], [[-1]] * 4, 75),
        (Embedding(), [[3, 4], [2, 0]], [[1, 0], [1, 0]], 80),
    ],
)
def test_fidelity(kind, output, reference, expected):
    counts = kind.agreement(
        *(torch.tensor(one, dtype=torch.float64) for one in (output, reference))
    )
    close(float(kind.fidelity(counts.sum(0))), expected, 1e-5)


@pytest.mark.parametrize("kind", [Segmentation(), Multilabel()])
@pytest.mark.parametrize("channels", [1, 3])
def test_the_target_pulls_towards_its_class(kind, channels):
    shape = (2, channels, *[6, 6] * (kind.name == "segmentation"))
    x, labels = torch.zeros(shape, requires_grad=True), torch.tensor([1, 0])
    (gradient,) = gradients(kind.target_loss(x, labels, 1.0).sum(), [x])
    assert kind.scores(-gradient).argmax(1).tolist() == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lraspp_mobilenet_v3_large", "segmentation"),
        ("ssdlite320_mobilenet_v3_large", "raw"),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", "raw"),
    ],
)
def test_torchvision_models_load_by_name(name, kind):
    pytest.importorskip("torchvision")
    assert (
        built_model("model=torchvision", f"model.name={name}", "model.pretrained=false").kind.name
        == kind
    )


@pytest.mark.slow
def test_a_hugging_face_detector_loads_by_name(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=3)
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path)
    model = built_model(
        "model=huggingface",
        f"model.name={tmp_path}",
        *kinds.OVERRIDES,
        "model.input_size=[3,32,32]",
    )
    assert list(model(torch.rand(2, 3, 32, 32))) == ["logits", "pred_boxes"]


@pytest.mark.slow
def test_detr_loads_with_its_processor(tmp_path):
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 3}
    sizes |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path)
    size = {"shortest_edge": 64, "longest_edge": 96}
    transformers.DetrImageProcessor(size=size).save_pretrained(tmp_path)
    model = built_model("model=huggingface", f"model.name={tmp_path}")
    assert (model.input_size, model.kind.name) == ((3, 64, 64), "raw")
    assert model(torch.rand(2, 3, 64, 64))["pred_boxes"].shape == (2, 3, 4)
