"""ResNet-18 and ResNet-34 for 32-pixel images, with the layer names of most public checkpoints."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn


class Block(nn.Module):
    """A basic residual block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.shortcut(x)).relu()


def _resnet(depths: Sequence[int], classes: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(64), relu=nn.ReLU()
    )
    for stage, depth in enumerate(depths):
        width = 64 << stage
        inputs = [max(64, width // 2)] + [width] * (depth - 1)
        layers[f"layer{stage + 1}"] = nn.Sequential(*(Block(one, width) for one in inputs))
    layers.update(
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), linear=nn.Linear(512, classes)
    )
    return nn.Sequential(layers)


def resnet18(classes: int = 10) -> nn.Module:
    return _resnet((2, 2, 2, 2), classes)


def resnet34(classes: int = 10) -> nn.Module:
    return _resnet((3, 4, 6, 3), classes)
