"""The models of ``compare_verdicts.py``, each with real images and a score on them."""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import small_models
import timm
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from small_models import FASHION, block, fitted
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_convert, box_iou  # type: ignore[import-untyped]

from deepinv.execution.context import Context
from deepinv.images.idx import read_idx
from deepinv.images.loading import read_eval_images
from deepinv.imports import resolve
from deepinv.models import fashion
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.export import export_graph
from deepinv.models.onnx.network import OnnxNetwork
from deepinv.models.sources.metadata import network_info
from deepinv.models.weights.loading import load_weights
from deepinv.models.wrapping import wrap
from deepinv.options import ModelOptions

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from detection_ap import average_precision

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
PLAIN = {"mean": [0.0], "std": [1.0]}
FONTS = Path("/usr/share/fonts/truetype/dejavu")
Run = Callable[[Tensor], Any]


class Subject(NamedTuple):
    """A model, and how well a function in its place does on real images, in ``unit``.

    A classifier or regressor also gives those ``images``, and a classifier their ``labels``.
    """

    model: ImageModel
    score: Callable[[Run], float]
    unit: str
    images: Tensor | None = None
    labels: Tensor | None = None


class Places(NamedTuple):
    """The folder of the data, that of the files which the benchmark makes, and its context."""

    data: Path
    cache: Path
    context: Context

    def wrapped(self, network: nn.Module, size: Any, **fed: Any) -> ImageModel:
        info = network_info(network.eval())._replace(input_size=size, **fed)
        return wrap("model", info, ModelOptions(), self.context).eval().requires_grad_(False)

    def read(self, folder: str | Path, model: ImageModel, every: int) -> tuple[Tensor, Tensor]:
        data = read_eval_images(self.data / folder, model, self.context)
        assert data is not None
        return data.read(range(0, len(data.labels), every)) / 255, data.labels[::every]


def in_batches(run: Run, images: Tensor, finish: Run = lambda x: x) -> Tensor:
    size = max(1, 2**19 // images[0, 0].numel())
    return torch.cat([finish(run(part)) for part in images.split(size)])


def classifier(model: ImageModel, images: Tensor, labels: Tensor) -> Subject:
    def score(run: Run) -> float:
        return 100 * float((in_batches(run, images).argmax(1) == labels).float().mean())

    return Subject(model, score, "points", images, labels)


def small(recipe: small_models.Recipe, at: Places) -> Subject:
    """One of the classifiers and regressors that the benchmark trains."""
    network, mean, std, (images, targets) = small_models.trained(
        recipe, at.data, at.cache / "weights.safetensors"
    )
    model = at.wrapped(network, tuple(images.shape[1:]), mean=[mean], std=[std])
    if not targets.is_floating_point():
        return classifier(model, images, targets)

    def score(run: Run) -> float:
        """The mean error, in percent of that of always answering the mean."""
        error = (in_batches(run, images).view_as(targets) - targets).abs().mean()
        return 100 * float(1 - error / (targets - targets.mean(0)).abs().mean())

    return Subject(model, score, "points", images)


def narrowed(whole: Subject, kept: list[int], data: tuple[Tensor, Tensor], at: Places) -> Subject:
    """A classifier of the ``kept`` classes alone, which are ones that it often confuses."""
    model, (images, labels) = whole.model, data
    head = [one for one in model.network.modules() if isinstance(one, nn.Linear)][-1]
    head.weight, head.bias = nn.Parameter(head.weight[kept]), nn.Parameter(head.bias[kept])
    fed = {"mean": model.mean.flatten().tolist(), "std": model.std.flatten().tolist()}
    rows, places = (labels[:, None] == torch.tensor(kept)).nonzero().T
    model = at.wrapped(model.network, model.input_size, classes=None, **fed)
    return classifier(model, images[rows], places)


def cifar(name: str, file: str, at: Places) -> Subject:
    network = resolve(f"{at.data}/cifar_resnet.py:{name}")()
    load_weights(network, at.data / file)
    classes = sorted(one.name for one in (at.data / "cifar10/test").iterdir())
    model = at.wrapped(network, (3, 32, 32), classes=classes, **IMAGENET)
    return classifier(model, *at.read("cifar10/test", model, 3))


def few_of_cifar(name: str, file: str, kept: list[int], at: Places) -> Subject:
    whole = cifar(name, file, at)
    return narrowed(whole, kept, at.read("cifar10/test", whole.model, 1), at)


def few_of_fashion(kept: list[int], at: Places) -> Subject:
    data = read_idx(FASHION, "t10k")
    return narrowed(bundled(False, at), kept, (data.images / 255, data.labels), at)


def imagenet(name: str, side: int, every: int, at: Places) -> Subject:
    size: dict[str, Any] = {"img_size": side} if name.startswith("vit") else {}
    model = at.wrapped(timm.create_model(name, pretrained=True, **size), (3, side, side))
    return classifier(model, *at.read("imagenet-500", model, every))


def bundled(is_folded: bool, at: Places) -> Subject:
    model = at.wrapped(fashion.teacher(), (1, 28, 28), mean=fashion.MEAN, std=fashion.STD)
    if is_folded:
        onnx.save(export_graph(model, torch.rand(2, 1, 28, 28), ["logits"]), at.cache / "net.onnx")
        model = at.wrapped(OnnxNetwork(at.cache / "net.onnx"), (1, 28, 28), **PLAIN)
    data = read_idx(FASHION, "t10k")
    return classifier(model, data.images[:3000] / 255, data.labels[:3000])


def detector(model: ImageModel, images: Tensor, truths: list[Tensor], decode: Run) -> Subject:
    """AP at an overlap of 0.5. ``truths`` are rows of class and corners."""

    def score(run: Run) -> float:
        hits: dict[int, list[tuple[float, bool]]] = {}
        for output, truth in zip(in_batches(run, images), truths, strict=True):
            boxes, scores, classes = decode(output)
            fits = box_iou(boxes, truth[:, 1:]) * (classes[:, None] == truth[:, 0])
            for row, chance, label in zip(fits, scores.tolist(), classes.tolist(), strict=True):
                if is_hit := bool((row >= 0.5).any()):
                    fits[:, row.argmax()] = 0
                hits.setdefault(label, []).append((chance, is_hit))
        labels, counts = torch.cat(truths)[:, 0].long().unique(return_counts=True)
        pairs = zip(labels.tolist(), counts.tolist(), strict=True)
        return 100 * float(np.mean([average_precision(hits.get(k, []), n) for k, n in pairs]))

    return Subject(model, score, "% of AP")


def scenes(at: Places, side: int) -> tuple[Tensor, list[Path]]:
    paths = sorted((at.data / "coco-128/images").iterdir())
    pictures = [np.array(Image.open(one).convert("RGB").resize((side, side), 2)) for one in paths]
    return torch.from_numpy(np.stack(pictures)).movedim(3, 1) / 255, paths


def fastestdet(is_folded: bool, at: Places) -> Subject:
    folder = at.data / "fastestdet"
    if is_folded:
        network = OnnxNetwork(folder / "FastestDet.onnx")
    else:
        load_weights(network := resolve(f"{folder}/user.py:build")(), folder / "fastestdet.pth")
    model = at.wrapped(network, (3, 352, 352), channel_order="bgr", **PLAIN)
    (images, paths), truths = scenes(at, 352), []
    for path in (at.data / f"coco-128/labels/{one.stem}.txt" for one in paths):
        words = path.read_text().split() if path.exists() else []
        rows = torch.tensor(list(map(float, words))).view(-1, 5)
        truths.append(torch.cat((rows[:, :1], box_convert(rows[:, 1:], "cxcywh", "xyxy")), 1))
    return detector(model, images, truths, resolve(f"{folder}/user.py:detections"))


def espnet(at: Places) -> Subject:
    """The scenes have no masks, so the truth is the model's own answer to their mirror images."""
    network = resolve(f"{at.data}/espnetv2/user.py:build")()
    load_weights(network, at.data / "espnetv2/espnetv2.pth")
    model, images = at.wrapped(network, (3, 160, 160), **IMAGENET), scenes(at, 160)[0][:96]

    def masks(run: Run, x: Tensor) -> Tensor:
        return in_batches(run, x, lambda y: y.max(1).indices)

    truth = cache(lambda: masks(model, images.flip(3)).flip(2))

    def score(run: Run) -> float:
        given = masks(run, images)
        common = [k for k in range(1, 21) if (truth() == k).float().mean() > 0.002]
        return float(np.mean([overlap(given == k, truth() == k) for k in common]))

    return Subject(model, score, "% of overlap")


def overlap(given: Tensor, truth: Tensor) -> float:
    return 100 * float((given & truth).sum() / (given | truth).sum())


class Denoiser(nn.Sequential):
    def __init__(self, width: int, norm: bool) -> None:
        middle = (block(width, width, norm=norm) for _ in range(3))
        super().__init__(block(3, width, norm=False), *middle, nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        return x - super().forward(x - 0.5) / 4


def denoiser(noise: float, norm: bool, at: Places) -> Subject:
    torch.manual_seed(0)
    network, (photos, _) = Denoiser(24, norm), scenes(at, 256)

    def noisy(x: Tensor) -> Tensor:
        return (x + noise * torch.randn_like(x)).clamp(0, 1)

    def loss() -> Tensor:
        top, left = torch.randint(224, [2])
        x = photos[torch.randint(96, [12]), :, top : top + 32, left : left + 32]
        return F.mse_loss(network(noisy(x)), x).log()

    clean = photos[96:, :, 96:160, 96:160]
    images = noisy(clean)
    fitted(network, at.cache / "weights.safetensors", 1000, loss)
    return Subject(
        at.wrapped(network, (3, 64, 64), **PLAIN),
        lambda run: -10 * math.log10(F.mse_loss(in_batches(run, images), clean)),
        "dB",
    )


class Yolo(nn.Module):
    """Boxes in pixels and ten scores, in YOLOv8's layout or, with an objectness, in YOLOv5's."""

    def __init__(self, has_objectness: bool, width: int = 16) -> None:
        super().__init__()
        sizes = (1, width, 2), (width, 2 * width, 2), (2 * width, 3 * width, 2)
        last = [block(3 * width, 3 * width) for _ in range(2)]
        head = nn.Conv2d(3 * width, 14 + has_objectness, 1)
        nn.init.constant_(head.get_parameter("bias")[4:], -4.0)
        self.body = nn.Sequential(*(block(*one) for one in sizes), *last, head)
        self.has_objectness = has_objectness
        self.cells = nn.Buffer(torch.cartesian_prod(*[torch.arange(8.0)] * 2).T.flip(0))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x).flatten(2).sigmoid()
        y = torch.cat((8 * (2 * y[:, :2] - 0.5 + self.cells), 48 * y[:, 2:4], y[:, 4:]), 1)
        return y.mT if self.has_objectness else y


def wardrobes(data: Any, count: int) -> tuple[Tensor, list[Tensor]]:
    """Images of 64 pixels with up to three pieces of clothing, and their rows of class and box."""
    images, truths = 0.3 * torch.rand(count, 1, 1, 1) * torch.rand(count, 1, 64, 64), []
    for image in images:
        rows = []
        for corner in torch.randperm(4)[: torch.randint(1, 4, ())].tolist():
            index, side = int(torch.randint(len(data.labels), ())), int(torch.randint(18, 31, ()))
            left, top = (32 * k + int(torch.randint(33 - side, ())) for k in divmod(corner, 2))
            piece = F.interpolate(data.images[index][None] / 255, side, mode="bilinear")[0]
            place = image[:, top : top + side, left : left + side]
            place.copy_(place.maximum(piece))
            rows.append([data.labels[index], left, top, left + side, top + side])
        truths.append(torch.tensor(rows).float())
    return images, truths


def yolo(has_objectness: bool, at: Places) -> Subject:
    torch.manual_seed(0)
    network, data = Yolo(has_objectness), cache(partial(read_idx, FASHION))

    def loss() -> Tensor:
        images, truths = wardrobes(data("train"), 24)
        y = network(images) if has_objectness else network(images).mT
        owners = torch.cat([torch.full([len(one)], k) for k, one in enumerate(truths)])
        labels, boxes = torch.cat(truths)[:, 0].long(), torch.cat(truths)[:, 1:]
        boxes = box_convert(boxes, "xyxy", "cxcywh")
        cells = (boxes[:, 1] // 8 * 8 + boxes[:, 0] // 8).long()
        wanted, counts = torch.zeros_like(y[..., 4:]), torch.ones_like(y[..., 4:])
        wanted[owners, cells, labels + has_objectness] = 1
        if has_objectness:
            wanted[owners, cells, 0] = 1
            counts[..., 1:] = wanted[..., :1]
        scores = F.binary_cross_entropy(y[..., 4:], wanted, counts, reduction="sum") / len(cells)
        return scores + F.l1_loss(y[owners, cells, :4], boxes) / 2

    def decode(y: Tensor) -> tuple[Tensor, ...]:
        y = y if has_objectness else y.T
        scores, classes = (y[:, 5:] * y[:, 4:5] if has_objectness else y[:, 4:]).max(1)
        boxes = box_convert(y[:, :4], "cxcywh", "xyxy")
        kept = batched_nms(boxes, scores, classes, 0.5)[:8]
        return boxes[kept], scores[kept], classes[kept]

    real = wardrobes(data("t10k"), 400)
    fitted(network, at.cache / "weights.safetensors", 1200, loss)
    return detector(at.wrapped(network, (1, 64, 64), **PLAIN), *real, decode)


def printed(at: Places, count: int, size: tuple[int, int]) -> tuple[Tensor, list[str], Tensor]:
    """Names of birds, tools and so on, in DejaVu over faded photographs. Also texts and masks."""
    random, fonts = np.random.default_rng(0), sorted(map(str, FONTS.glob("DejaVuS*.ttf")))
    info, (photos, _) = timm.data.ImageNetInfo(), scenes(at, 320)
    names = [info.index_to_description(k).split(",")[0] for k in range(1000)]
    images, texts, masks = [], [], torch.zeros(count, *size, dtype=torch.bool)
    for index, mask in enumerate(masks):
        ground = 0.55 + 0.45 * photos[index % 128, :, : size[0], : size[1]]
        picture = Image.fromarray((255 * ground).byte().movedim(0, 2).numpy())
        pen = ImageDraw.Draw(picture)
        for middle in range(24, size[0], 48):
            text = random.choice([one for one in names if 4 < len(one) < size[1] // 24])
            font = ImageFont.truetype(random.choice(fonts), int(random.integers(20, 32)))
            pen.text((6, middle), text, tuple(random.integers(0, 110, 3)), font, "lm")
            left, top, right, bottom = pen.textbbox((6, middle), text, font, "lm")
            edge = (bottom - top) // 4  # the detector was trained on shrunken boxes
            mask[top + edge : bottom - edge, left + edge : right - edge] = True
        images.append(np.array(picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.3)))))
        texts.append(text)
    return torch.from_numpy(np.stack(images)).movedim(3, 1) / 255, texts, masks


def paddle(at: Places, file: str, size: tuple[int, int], **fed: Any) -> ImageModel:
    network = OnnxNetwork(at.data / f"paddleocr/{file}_infer.onnx")
    return at.wrapped(network, (3, *size), mean=[0.5], std=[0.5], channel_order="bgr", **fed)


def text_detector(at: Places) -> Subject:
    model, (images, _, masks) = (
        paddle(at, "ch_PP-OCRv4_det", (192, 256)),
        printed(at, 32, (192, 256)),
    )
    return Subject(
        model, lambda run: overlap(in_batches(run, images)[:, 0] > 0.3, masks), "% of overlap"
    )


def text_angle(at: Places) -> Subject:
    images, labels = printed(at, 500, (48, 192))[0], torch.arange(500) % 2
    images[1::2] = images[1::2].flip(2, 3)
    return classifier(paddle(at, "ch_ppocr_mobile_v2.0_cls", (48, 192)), images, labels)


def text_reader(at: Places) -> Subject:
    model = paddle(at, "ch_PP-OCRv4_rec", (48, 320), output="sequence")
    metadata = onnx.load(at.data / "paddleocr/ch_PP-OCRv4_rec_infer.onnx").metadata_props
    letters = ["", *next(one.value for one in metadata if one.key == "character").splitlines(), ""]
    images, texts, _ = printed(at, 200, (48, 320))

    def score(run: Run) -> float:
        best = in_batches(run, images, lambda y: y.argmax(2))
        read = ["".join(letters[k] for k in one.unique_consecutive()) for one in best]
        return 100 * np.mean([a == b.replace(" ", "") for a, b in zip(read, texts, strict=True)])

    return Subject(model, score, "points")


# The method and its thresholds were set on the first half alone.
FIRST_HALF: dict[str, Callable[[Places], Subject]] = {
    "resnet20": partial(cifar, "resnet20", "resnet20-12fca82f.th"),
    "mobilenetv3": partial(imagenet, "mobilenetv3_small_100.lamb_in1k", 224, 1),
    "fastestdet": partial(fastestdet, False),
    "fastestdet-folded": partial(fastestdet, True),
    "espnetv2": espnet,
    "denoiser": partial(denoiser, 0.1, True),
    "yolov8-style": partial(yolo, False),
    "ocr-recogniser": text_reader,
    "ocr-angle": text_angle,
    "cat-or-dog": partial(few_of_cifar, "resnet20", "resnet20-12fca82f.th", [3, 5]),
    "shirt-or-top": partial(few_of_fashion, [0, 6]),
    "efficientnet": partial(imagenet, "efficientnet_b0.ra_in1k", 160, 1),
    "resnet50": partial(imagenet, "resnet50.a1_in1k", 128, 1),
    **{name: partial(small, recipe) for name, recipe in small_models.FIRST_HALF.items()},
}
SECOND_HALF: dict[str, Callable[[Places], Subject]] = {
    "fashion": partial(bundled, False),
    "fashion-folded": partial(bundled, True),
    "resnet18": partial(imagenet, "resnet18.a1_in1k", 128, 1),
    "vit-small": partial(imagenet, "vit_small_patch16_224.augreg_in21k_ft_in1k", 128, 2),
    "denoiser-without-norm": partial(denoiser, 0.06, False),
    "yolov5-style": partial(yolo, True),
    "ocr-detector": text_detector,
    "resnet32": partial(cifar, "resnet32", "resnet32-d509ac18.th"),
    "deer-or-bird": partial(few_of_cifar, "resnet32", "resnet32-d509ac18.th", [2, 4]),
    "three-tops": partial(few_of_fashion, [2, 4, 6]),
    **{name: partial(small, recipe) for name, recipe in small_models.SECOND_HALF.items()},
}
