"""What a recorder works out about a model once, and keeps until the model's structure changes."""

from typing import Any

from torch import nn

from deepinv.modules.copies import unwrap
from deepinv.statistics.direct_calls import may_call_forward
from deepinv.statistics.layers import Layer
from deepinv.statistics.sample_axis import SampleAxes
from deepinv.torch_internals import buffer_table, child_table


class Survey:
    """The measured ``layers`` of ``model``, and what a recording must change in order to see them.

    Attributes:
        directly_called: The layers' classes, if the model may run ``layer.forward(x)``.
        nesting_encoders: Transformer encoders that drop a batch's padding when there is no
            gradient. Their moments would then depend on whether there is one.
        tables: What the arithmetic on one recording leaves for the next.
    """

    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        self.layers = layers
        self.tables: dict[Any, Any] = {}
        self.sample_axes = SampleAxes(unwrap(model), layers)
        self._modules = list(model.modules())
        self._structure = self._describe()
        is_measured_itself = layers[0].module is unwrap(model)
        self.directly_called: set[type[nn.Module]] = set()
        if is_measured_itself or may_call_forward(model):
            self.directly_called = {type(layer.module) for layer in layers}
        self.nesting_encoders = [
            module
            for module in self._modules
            if isinstance(module, nn.TransformerEncoder)
            and getattr(module, "enable_nested_tensor", False)
        ]

    def _describe(self) -> list[tuple[Any, ...]]:
        return [
            (
                type(module),
                vars(module).get("forward"),
                buffer_table(module).get("running_mean") is None,
                *child_table(module).items(),
            )
            for module in self._modules
        ]

    def is_current(self) -> bool:
        return self._describe() == self._structure
