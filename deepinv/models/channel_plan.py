"""A channel plan: the indices that each layer loses, on its ``in`` or ``out`` side."""

from torch import nn

Plan = dict[str, dict[str, list[int]]]


def plans_of(network: nn.Module) -> list[Plan]:
    """The cuts that ``network`` has been through, in order."""
    return vars(network).get("_channel_plans", [])


def apply_plan(network: nn.Module, plan: Plan) -> None:
    """Apply ``plan`` in place, with Torch-Pruning's rule for each kind of layer."""
    import torch_pruning

    rules = torch_pruning.DependencyGraph()
    for name, sides in plan.items():
        layer = network.get_submodule(name)
        rule = rules.get_pruner_of_module(layer)
        for side, indices in sides.items():
            {"in": rule.prune_in_channels, "out": rule.prune_out_channels}[side](layer, indices)
    vars(network)["_channel_plans"] = [*plans_of(network), plan]


def kept(plan: Plan, name: str, side: str, count: int) -> list[int]:
    """Which of a layer's ``count`` channels survive."""
    return sorted(set(range(count)) - set(plan.get(name, {}).get(side, ())))
