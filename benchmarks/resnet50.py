"""An untrained ResNet-50 that has statistics to match, for timings that need no download."""

import torch
from torch import Tensor, nn


def _layer(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, *, is_first: bool) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_layer(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_layer(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_layer(width, 4 * width, 1),
        )
        self.shortcut = _layer(inputs, 4 * width, 1, stride) if is_first else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


def resnet50(width: int = 64, classes: int = 1000) -> nn.Module:
    """Its first stage gives ``4 * width`` channels. Its statistics are those of noise."""
    channels = max(4, width)
    layers = [*_layer(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(Bottleneck(channels, width << stage, stride, is_first=block == 0))
            channels = 4 * (width << stage)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    model = nn.Sequential(*layers, *head)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], model)
    return model.eval()


def settings(side: int = 224, **options: int) -> dict[str, object]:
    """The section ``model`` of a job on ``resnet50(**options)``."""
    return {
        "factory": f"{__file__}:resnet50",
        "options": options,
        "input_size": [3, side, side],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }
