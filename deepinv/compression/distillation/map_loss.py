"""The last feature maps of a pruned student, held to its teacher's channel for channel.

Through an adapter they could drift away from what the layers after them expect.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from deepinv.compression.distillation.hints import FINER, as_map, last_maps, pair_layers
from deepinv.compression.pruning.layers import Weighted, watching
from deepinv.execution.precision import to_device
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, kept
from deepinv.modules.channels import upcast
from deepinv.modules.copies import frozen, recording_outputs


class MapLoss:
    """Squared errors, relative to the teacher's energy. ``student`` was cut from it by ``plan``.

    ``channels`` has, by layer, the teacher's channels that the student has kept. They are those of
    the latest layer that writes so many. A map without such a layer is left out.
    """

    def __init__(
        self, teacher: ImageModel, student: ImageModel, plan: Plan, example: Tensor
    ) -> None:
        maps = last_maps(student, example)
        self._size, self.channels = teacher.input_size[1:], dict[str, Tensor]()
        self._layers = [
            {name: one.network.get_submodule(name) for name, _ in pair_layers(maps, maps)}
            for one in (teacher, student)
        ]
        writers = {
            k: one for k, one in teacher.network.named_modules() if isinstance(one, Weighted)
        }
        latest: dict[int, list[int]] = {}

        def see(name: str, _: Tensor, output: Tensor) -> None:
            if layer := writers.get(name):
                count = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
                latest[count] = kept(plan, name, "out", count)
            if name in own:
                width, left = (self._map(one).shape[1] for one in (output, own[name]))
                channels = list(range(width)) if left == width else latest.get(width, [])
                if len(channels) == left:
                    self.channels[name] = torch.tensor(channels)

        with torch.no_grad(), frozen(student), recording_outputs(self._layers[1]) as own:
            student(example)
        with torch.no_grad(), watching(writers | self._layers[0], see):
            teacher(example)

    def _map(self, output: object) -> Tensor:
        x = as_map(output, self._size)
        assert x is not None
        return upcast(x)

    @contextmanager
    def record(self, errors: list[Tensor]) -> Iterator[None]:
        """Run both networks once in this block, to get each image's error in ``errors``."""
        with (
            recording_outputs(self._layers[0]) as taught,
            recording_outputs(self._layers[1]) as own,
        ):
            yield
        for name in filter(self.channels.__contains__, self._layers[0]):
            x, target = self._map(own[name]), self._map(taught[name])
            if x.shape != target.shape:
                target = target.index_select(1, to_device(self.channels[name], x.device))
            energy = target.square().sum((1, 2, 3)) + 1e-12
            errors.append((x - target).square().sum((1, 2, 3)) / energy * FINER ** len(errors))
