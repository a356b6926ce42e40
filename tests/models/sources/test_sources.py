"""Models from each source, with no network."""

import json
import shutil
import sys

import pytest
import torch

from deepinv.errors import UserError
from deepinv.models.weights.loading import save_weights
from tests import kinds
from tests.commands import (
    SMALL,
    built_model,
    metrics,
    networks_of,
    shared_figures,
    summary,
    train,
)
from tests.reference import close, trained

FACTORY = """
from types import SimpleNamespace
from torch import nn
from neighbour_of_factory import WIDTH

FORMS = {
    "plain": lambda x: x,
    "tuple": lambda x: (x, x.sum()),
    "dict": lambda x: {"features": x.sum(), "logits": x},
    "single": lambda x: {"out": x},
    "object": lambda x: SimpleNamespace(logits=x),
    "unnamed": lambda x: {"a": x, "b": x},
    "flat": lambda x: x[:, 0],
}

class Net(nn.Sequential):
    def __init__(self, form="plain", classes=2, norm="BatchNorm2d"):
        layers = nn.Conv2d(1, WIDTH, 3), getattr(nn, norm)(WIDTH), nn.AdaptiveAvgPool2d(1)
        super().__init__(*layers, nn.Flatten(), nn.Linear(WIDTH, classes))
        self.form = form

    def forward(self, x):
        return FORMS[self.form](super().forward(x))
"""


@pytest.fixture
def custom(tmp_path, monkeypatch):
    """Overrides for a two-class teacher on one-channel, non-square images."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_factory.py").write_text("WIDTH = 4")
    (tmp_path / "my_net.py").write_text(FACTORY)
    overrides = ["model=custom", f"model.factory={tmp_path}/my_net.py:Net"]
    overrides += ["model.input_size=[1,9,14]", "model.mean=[0.5]", "model.std=[0.25]"]
    save_weights(trained(built_model(*overrides).network), tmp_path / "net.safetensors")
    student = ["student=custom", f"student.factory={tmp_path}/my_net.py:Net"]
    return [*overrides, f"model.weights={tmp_path}/net.safetensors", *student]


@pytest.mark.parametrize("form", ["tuple", "dict", "single", "object"])
def test_logits_in_any_form(custom, form):
    model, plain = (
        built_model(*custom, f"+model.options.form={form}").eval(),
        built_model(*custom).eval(),
    )
    assert model.classes == ("0", "1")
    for count in (1, 7, 43):
        images = torch.rand(count, 1, 9, 14)
        close(model(images), plain.network((images - 0.5) / 0.25), 0)


def test_a_factory_in_a_module_of_the_working_folder(custom, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sys.path.remove(str(tmp_path))
    model = built_model(*custom, "model.factory=my_net:Net", "model.classes=[cat,dog]")
    assert model.classes == ("cat", "dog")


def test_distilling_a_custom_model_on_any_world_size(custom, ranks, tmp_path):
    overrides = [*SMALL, *custom, "+student.options.form=object", "precision=fp64"]
    train(tmp_path / "one", *overrides, export=True)
    ranks.run(train, tmp_path / "three", *overrides)
    close(shared_figures(tmp_path / "three"), shared_figures(tmp_path / "one"), 1e-8)
    assert summary(tmp_path / "one")["accuracy"] is None
    assert "accuracy" not in metrics(tmp_path / "one")[-1]
    program = torch.export.load(tmp_path / "one" / "student.pt2").module()
    assert program(torch.rand(7, 1, 9, 14)).shape == (7, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("model.factory=nowhere.py:Net", "model.factory=nowhere.py:Net: FileNotFoundError"),
        ("model.factory=torch.nn:Nope", "no attribute 'Nope'"),
        ("model.factory=Net", "file.py:function or module:function"),
        ("model.factory=builtins:dict", "returned a dict"),
        ("model.mean=null model.std=null", "Give model.mean, model.std"),
        ("model.weights=null", "still 0 and 1.*model.weights"),
        ("+model.options.form=unnamed model.output=classification", "no tensor called logits"),
        ("+model.options.form=flat model.output=classification", r"shape \(2,\)"),
        ("+student.options.classes=3", "student has 3 outputs, but the teacher has 2"),
        ("student.input_size=[1,8,8]", "the teacher's input size"),
    ],
)
def test_a_bad_custom_model(custom, refused, changes, message):
    refused(message, *custom, *changes.split())


@pytest.mark.parametrize(
    ("source", "package"),
    [("timm", "timm"), ("torchvision", "torchvision"), ("huggingface", "transformers")],
)
def test_a_missing_package_is_named(refused, monkeypatch, source, package):
    monkeypatch.setitem(sys.modules, package, None)
    refused(f"pip install {package}", f"model={source}", "model.name=resnet18")


@pytest.mark.parametrize(
    ("source", "name"), [("timm", "resnet18.a1_in1k"), ("torchvision", "resnet18.imagenet1k_v1")]
)
def test_metadata_of_named_architectures(source, name):
    pytest.importorskip(source)
    model = built_model(f"model={source}", f"model.name={name}", "model.pretrained=false")
    assert (model.input_size, model.classes[1]) == ((3, 224, 224), "goldfish")
    close(model.std.flatten().tolist(), [0.229, 0.224, 0.225], 1e-6)


def test_a_named_student_is_sized_for_its_teacher():
    pytest.importorskip("timm")
    teacher, student = networks_of("student=timm", "student.name=test_resnet").values()
    assert student(torch.rand(2, 1, 28, 28)).shape == (2, 10)
    close((student.mean, student.std), (teacher.mean, teacher.std), 0)


def test_a_huggingface_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "cat, feline", 1: "dog"}
    )
    network = trained(transformers.ResNetForImageClassification(config)).float().eval()
    network.save_pretrained(tmp_path / "hub")
    steps = {"size": {"shortest_edge": 20}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "hub" / "preprocessor_config.json").write_text(json.dumps(steps))
    model = built_model("model=huggingface", f"model.name={tmp_path}/hub").eval()
    assert (model.input_size, model.classes) == ((3, 20, 20), ("cat", "dog"))
    images = torch.rand(2, 3, 20, 20)
    close(model(images), network((images - 0.5) / 0.25).logits, 1e-6)
    network.resnet.save_pretrained(tmp_path / "headless")
    (tmp_path / "headless" / "preprocessor_config.json").write_text(json.dumps(steps))
    assert (
        built_model("model=huggingface", f"model.name={tmp_path}/headless").kind.name == "embedding"
    )
    shutil.copy(tmp_path / "hub" / "config.json", tmp_path / "headless")
    with pytest.raises(UserError, match=r"not a whole ResNetForImageClassification.*classifier"):
        built_model("model=huggingface", f"model.name={tmp_path}/headless")


def save_version(folder, seed, **options):
    """A Hugging Face classifier whose weights, classes and processor all follow ``seed``."""
    transformers = pytest.importorskip("transformers")
    names = {0: f"cat {seed}", 1: "dog"}
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=names
    )
    network = trained(transformers.ResNetForImageClassification(config), seed).float()
    network.save_pretrained(folder, **options)
    steps = {"size": {"shortest_edge": 20 + seed}}
    (folder / "preprocessor_config.json").write_text(json.dumps(steps))
    return network


@pytest.mark.parametrize("way", ["subfolder", "number", "variant", "revision", "weights"])
def test_config_weights_and_processor_come_from_one_place(tmp_path, way):
    repository, commit = tmp_path / "models--someone--net", "2" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "v2").write_text(commit)
    name, folder, options = {
        "number": (tmp_path, tmp_path / "2", {"subfolder": 2}),
        "variant": (tmp_path, tmp_path, {"variant": "v2"}),
        "revision": (
            "someone/net",
            repository / "snapshots" / commit,
            {"revision": "v2", "cache_dir": tmp_path, "local_files_only": True, "token": False},
        ),
    }.get(way, (tmp_path, tmp_path / "v2", {"subfolder": "v2"}))
    save_version(tmp_path / "old", 1)
    shutil.copytree(tmp_path / "old", tmp_path, dirs_exist_ok=True)
    expected = save_version(folder, 2, variant=options.get("variant"))
    typed = [f"+model.options.{key}={value}" for key, value in options.items()]
    if way == "weights":
        save_weights(expected, folder / "own.safetensors")
        typed.append(f"model.weights={folder}/own.safetensors")
    model = built_model("model=huggingface", f"model.name={name}", *typed)
    assert (model.input_size, model.classes) == ((3, 22, 22), ("cat 2", "dog"))
    close(list(model.network.parameters()), list(expected.parameters()), 0)


def test_a_misspelt_huggingface_option_is_refused(tmp_path):
    save_version(tmp_path, 1)
    with pytest.raises(UserError, match="sub_folder"):
        built_model("model=huggingface", f"model.name={tmp_path}", "+model.options.sub_folder=v2")


@pytest.mark.parametrize("pretrained", [True, False])
def test_any_huggingface_head_is_kept(tmp_path, pretrained):
    transformers = pytest.importorskip("transformers")
    config = transformers.Swin2SRConfig(embed_dim=4, depths=[1], num_heads=[1], window_size=2)
    transformers.Swin2SRForImageSuperResolution(config).save_pretrained(tmp_path)
    source = ["model=huggingface", f"model.name={tmp_path}", f"model.pretrained={pretrained}"]
    network = built_model(*source, *kinds.OVERRIDES).network
    assert network(torch.rand(1, 3, 8, 12)).reconstruction.shape == (1, 3, 16, 24)


def test_own_weights_do_not_take_the_architectures_class_names(tmp_path):
    pytest.importorskip("timm")
    named = ["model=timm", "model.name=test_resnet", "model.input_size=[3,32,32]"]
    save_weights(
        built_model(*named, "model.pretrained=false").network, tmp_path / "net.safetensors"
    )
    assert built_model(*named, f"model.weights={tmp_path}/net.safetensors").classes[:2] == (
        "0",
        "1",
    )


@pytest.mark.parametrize("role", ["model", "student", "verifier", "prior"])
def test_every_role_can_choose_its_weights(tmp_path, capsys, role):
    sets = {
        name: trained(built_model().network, seed).state_dict() for seed, name in enumerate("ab")
    }
    torch.save(sets, tmp_path / "net.pt")
    chosen = [f"{role}=fashion", f"{role}.name=teacher", f"{role}.weights={tmp_path}/net.pt"]
    chosen.insert(0, "task=distill" if role == "student" else "task=invert")
    model = networks_of(*chosen, f"{role}.weights_key=b")[role]
    close(model.network.head.weight.double(), sets["b"]["head.weight"].double(), 1e-6)
    assert "took the weights under b" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"Choose one with {role}.weights_key"):
        networks_of(*chosen)
    with pytest.raises(UserError, match=f"needs a checkpoint as {role}.weights"):
        networks_of(*chosen[:3], f"{role}.weights_key=b")


def test_the_summary_says_which_weights_were_taken(tmp_path):
    state = built_model().network.state_dict()
    torch.save({"state_dict": state, "state_dict_ema": state}, tmp_path / "net.pt")
    invert = ["task=invert", "task.images=2", "task.steps=1"]
    train(tmp_path / "run", *invert, f"model.weights={tmp_path}/net.pt")
    assert "under state_dict, and not" in summary(tmp_path / "run")["warnings"][0]


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("stage2.norm.running_var", -0.5, r"negative \(-0.5\)"),
        ("stage2.norm.running_var", float("inf"), "not finite"),
        ("norm5.running_mean", float("nan"), "not finite"),
        ("stage3.conv.weight", float("nan"), "not finite"),
        ("head.bias", float("inf"), "not finite"),
    ],
)
def test_a_damaged_tensor_is_named_before_any_work(tmp_path, refused, key, value, fault):
    state = built_model().network.state_dict()
    state[key][1] = value
    torch.save(state, tmp_path / "net.pt")
    refused(f"model: {key} is {fault}", f"model.weights={tmp_path}/net.pt")


@pytest.fixture
def timm_options(tmp_path):
    """Builds a timm model whose pretrained weights lie in a local file."""
    timm = pytest.importorskip("timm")

    def options(role, name):
        torch.save(timm.create_model(name).state_dict(), tmp_path / "hub.pth")
        overlay = f"+{role}.options.pretrained_cfg_overlay={{file:'{tmp_path}/hub.pth'}}"
        return [f"{role}=timm", f"{role}.name={name}", f"{role}.pretrained=true", overlay]

    return options


@pytest.mark.parametrize(
    ("name", "option", "tensor"),
    [
        ("test_resnet", "num_classes=5", "fc.weight"),
        ("test_vit", "num_classes=5 weight_init=jax", "head.weight"),  # it starts at zero
    ],
)
def test_a_new_head_on_timms_weights_is_refused(timm_options, refused, name, option, tensor):
    typed = [f"+model.options.{word}" for word in option.split()]
    message = f"{tensor} would be random.*model.weights"
    refused(message, "task=quantize", *timm_options("model", name), *typed)


def test_options_that_leave_timms_weights_whole_are_taken(timm_options, tmp_path):
    model = built_model(*timm_options("model", "test_resnet"), "+model.options.num_classes=0")
    close(model.network.conv1[0].weight, torch.load(tmp_path / "hub.pth")["conv1.0.weight"], 0)


def test_a_student_may_have_a_new_head(timm_options, tmp_path):
    sized = ["+student.options.num_classes=10", "+student.options.in_chans=1"]
    sized += ["student.mean=[0.3]", "student.std=[0.3]"]
    student = networks_of(*timm_options("student", "test_resnet"), *sized)["student"].network
    assert student.fc.out_features == 10
    close(student.conv1[3].weight, torch.load(tmp_path / "hub.pth")["conv1.3.weight"], 0)


@pytest.mark.parametrize(
    "options", [["num_labels=5"], ["num_labels=5", "ignore_mismatched_sizes=true"], ["depths=[2]"]]
)
def test_new_layers_on_huggingface_weights_are_refused(tmp_path, options):
    save_version(tmp_path, 1)
    typed = [f"+model.options.{option}" for option in options]
    with pytest.raises(UserError, match=r"would be random.*model\.weights"):
        built_model("model=huggingface", f"model.name={tmp_path}", *typed)


def test_a_new_head_on_torchvisions_weights_is_refused(refused):
    pytest.importorskip("torchvision")
    named = ["model=torchvision", "model.name=resnet18", "+model.options.num_classes=5"]
    refused("num_classes=5 would be random.*model.weights", *named)


def test_a_torchvision_student_may_have_a_new_head(monkeypatch):
    models = pytest.importorskip("torchvision").models
    state = models.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    teacher = ["model=timm", "model.name=test_resnet", "model.pretrained=false"]
    teacher += ["+model.options.num_classes=5", "model.input_size=[3,32,32]"]
    named = ["student=torchvision", "student.name=shufflenet_v2_x0_5", "student.pretrained=true"]
    student = networks_of(*teacher, *named, "+student.options.num_classes=5")["student"].network
    assert student.fc.out_features == 5
    close(student.conv5[0].weight, state["conv5.0.weight"], 0)


@pytest.mark.parametrize("name", ["googlenet", "inception_v3.IMAGENET1K_V1"])
def test_a_checkpoint_that_may_need_its_input_rescaled_is_refused(tmp_path, refused, name):
    pytest.importorskip("torchvision")
    torch.save({"fc.bias": torch.ones(3)}, tmp_path / "net.pt")
    named = ["model=torchvision", f"model.name={name}", f"model.weights={tmp_path}/net.pt"]
    refused(r"\+model.options.transform_input=true", *named)


def test_googlenet_loads_in_the_form_that_the_options_give(tmp_path):
    models = pytest.importorskip("torchvision").models
    form = {"transform_input": True, "aux_logits": False, "init_weights": False}
    network = models.googlenet(**form).eval()
    torch.save(network.state_dict(), tmp_path / "net.pt")
    named = ["model=torchvision", "model.name=googlenet", f"model.weights={tmp_path}/net.pt"]
    typed = [f"+model.options.{key}={value}" for key, value in form.items()]
    model = built_model(*named, *typed, "model.input_size=[3,32,32]")
    assert model.network.transform_input


def test_a_processor_that_cannot_be_fetched_is_not_taken_for_none(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("We couldn't connect to the hub")

    save_version(tmp_path, 1)
    monkeypatch.setattr("transformers.AutoImageProcessor.from_pretrained", fail)
    with pytest.raises(UserError, match="couldn't connect"):
        built_model("model=huggingface", f"model.name={tmp_path}")


def test_a_broken_package_is_not_called_missing(refused, tmp_path, monkeypatch):
    (tmp_path / "timm.py").write_text("import a_dependency_of_timm")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    refused("timm is installed, but.*a_dependency_of_timm", "model=timm", "model.name=resnet18")
