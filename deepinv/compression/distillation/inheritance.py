"""Start a student from its teacher's weights, where the shapes allow."""

import torch
from torch import Tensor, nn

from deepinv.torch_internals import buffer_table, parameter_table

_Tensors = dict[str, Tensor]


def _tensors_by_layer(network: nn.Module) -> dict[str, _Tensors]:
    """The weights and running statistics of each layer that has some."""
    layers = {}
    for layer_name, layer in network.named_modules():
        tensors: _Tensors = {}
        for name, weight in parameter_table(layer).items():
            if weight is not None:
                tensors[name] = weight
        for name, buffer in buffer_table(layer).items():
            if buffer is not None and name.startswith("running_"):
                tensors[name] = buffer
        if tensors:
            layers[layer_name] = tensors
    return layers


def _shapes(tensors: _Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _has_frozen_parameter(tensors: _Tensors) -> bool:
    parameters = [tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter)]
    return not all(parameter.requires_grad for parameter in parameters)


@torch.no_grad()
def inherit_weights(student: nn.Module, teacher: nn.Module) -> list[str]:
    """Copy the leading layers that match in shape, and any others that match in shape and name.

    Returns the student's names for them. A layer with a frozen parameter is left as it is.
    """
    student_layers = _tensors_by_layer(student)
    teacher_layers = _tensors_by_layer(teacher)

    sources = {}  # for the name of a student's layer, the teacher's tensors
    for name, tensors in student_layers.items():
        if name in teacher_layers and _shapes(teacher_layers[name]) == _shapes(tensors):
            sources[name] = teacher_layers[name]
    # The leading layers are matched by their order, whatever their names.
    for name, source in zip(student_layers, teacher_layers.values(), strict=False):
        if _shapes(source) != _shapes(student_layers[name]):
            break
        sources[name] = source

    inherited = [name for name in sources if not _has_frozen_parameter(student_layers[name])]
    for name in inherited:
        for key, tensor in student_layers[name].items():
            tensor.copy_(sources[name][key])
    return inherited
