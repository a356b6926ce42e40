"""A photograph reaches a network as the network's own transform would hand it over."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from deepinv.errors import UserError
from deepinv.images.folders import ImageFolder
from deepinv.models.sources.metadata import NetworkInfo, huggingface_info, network_info
from deepinv.models.sources.preprocessing import measure_transform
from deepinv.models.wrapping import wrap, wrap_verifier
from deepinv.options import ModelOptions
from tests.commands import built_model, cpu_context
from tests.reference import close


@pytest.fixture
def photo(tmp_path):
    """Smooth, so that resampling filters agree, and unlike any probe."""
    coarse = torch.randint(256, (4, 5, 3), dtype=torch.uint8).numpy()
    Image.fromarray(coarse).resize((330, 210), Image.Resampling.BICUBIC).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def pooling():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def wrapped(info, **changes):
    return wrap("model", info, ModelOptions().model_copy(update=changes), cpu_context())


def fed(model, photo):
    pixels = ImageFolder([photo], torch.zeros(1), model.input_size, model.framing).read([0])
    return model.normalise(pixels / 255)[0]


def check_feeding(model, photo, expected):
    assert model.input_size == expected.shape
    assert (fed(model, photo) - expected).abs().mean() < 0.04 * expected.std()


def square(side):
    return {"height": side, "width": side}


PROCESSORS = [
    ("EfficientNet", {"size": square(96), "image_std": [0.4, 0.5, 0.6], "include_top": True}),
    ("EfficientNet", {"size": square(96), "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("MobileViT", {"size": {"shortest_edge": 144}, "crop_size": square(128)}),
    ("MobileViT", {}),
    ("MobileNetV2", {}),
    ("ConvNext", {"size": {"shortest_edge": 224}}),
    ("ConvNext", {"size": {"shortest_edge": 384}}),
    ("DeiT", {}),
    ("Levit", {}),
    ("ViT", {"size": {"height": 64, "width": 96}, "do_rescale": False}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), PROCESSORS)
def test_hugging_face_processors(tmp_path, photo, name, settings):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    network = pooling()
    network.config = transformers.ResNetConfig()
    expected = processor(images=Image.open(photo), return_tensors="pt")["pixel_values"][0]
    check_feeding(wrapped(huggingface_info(network, str(tmp_path))), photo, expected)


@pytest.mark.slow
def test_a_processor_that_needs_its_own_code_or_is_damaged(tmp_path):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}'
    )
    network = pooling()
    network.config = transformers.ResNetConfig()
    with pytest.raises(UserError, match=r"preprocessing cannot be reproduced.*Give input_size"):
        wrapped(huggingface_info(network, str(tmp_path)))
    assert not (tmp_path / "ran").exists()
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32,}')
    info = huggingface_info(network, str(tmp_path))
    assert "not a valid JSON" in info.doubt
    assert info.classes is None


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["center", "squash"])
def test_timm(photo, mode):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": mode})
    data = timm.data.resolve_model_data_config(network)
    model = wrapped(network_info(network))
    check_feeding(model, photo, timm.data.create_transform(**data)(Image.open(photo)))
    assert model.framing.crop == data["crop_pct"]
    close(model.mean.flatten(), torch.tensor(data["mean"]), 0)


@pytest.mark.slow
def test_torchvision(photo):
    models = pytest.importorskip("torchvision").models
    model = built_model("model=torchvision", "model.name=squeezenet1_1", "model.pretrained=false")
    steps = models.get_model_weights("squeezenet1_1").DEFAULT.transforms()
    check_feeding(model, photo, steps(Image.open(photo)))
    assert model.framing.crop == 224 / 256
    close(model.std.flatten(), torch.tensor(steps.std), 0)


def to_tensor(picture):
    return torch.tensor(np.atleast_3d(picture.resize((32, 32)))).permute(2, 0, 1) / 255


def measured(transform, channels=3):
    return NetworkInfo(pooling(), **measure_transform(transform, channels, {}))


def test_one_channel(photo):
    info = measured(lambda picture: (to_tensor(picture) - 0.3) / 0.2, 1)
    expected = (to_tensor(Image.open(photo).convert("L")) - 0.3) / 0.2
    check_feeding(wrapped(info, output="raw"), photo, expected)


@pytest.mark.parametrize(
    "change",
    [torch.sqrt, torch.neg, torch.flatten, lambda x: x - x.mean(), lambda x: x.roll(1, 0)],
)
def test_colours_that_no_mean_and_std_give_are_refused(change):
    info = measured(lambda picture: change(to_tensor(picture)))
    with pytest.raises(UserError, match=r"cannot be reproduced.*mean, std"):
        wrapped(info)
    model = wrapped(info, input_size=(3, 8, 8), mean=[0.5], std=[0.5])
    with pytest.raises(UserError, match="cannot be reproduced"):
        wrap_verifier(info, ModelOptions(), model, cpu_context())


@pytest.mark.parametrize(
    "frame",
    [
        lambda picture: ImageOps.pad(picture, (32, 32)),
        lambda picture: ImageOps.fit(picture, (32, 32), centering=(0, 0)),
    ],
)
def test_another_framing_is_refused_when_a_photograph_needs_it(photo, frame):
    info = measured(lambda picture: to_tensor(frame(picture)))
    with pytest.raises(UserError, match=r"off centre.*set resize"):
        fed(wrapped(info), photo)
    check_feeding(wrapped(info, resize="stretch"), photo, to_tensor(Image.open(photo)))
