"""Time and peak memory of ``deepinv.ntk`` against ``vmap(jacrev)`` with ``einsum``.

    python benchmarks/compare_ntk.py [model=... overrides]

It measures a 784-1000-1000-10 MLP, and then the model that the overrides name. With curvlinops
installed, its Jacobian operators stand beside ``deepinv.ntk_vector_product``.
"""

import argparse
from collections.abc import Callable
from importlib.util import find_spec

import torch
from benchmarking import composed
from timing import interleaved
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap

import deepinv

Contenders = dict[str, Callable[[], Tensor]]


def dense_kernel(model: nn.Module, x: Tensor) -> Tensor:
    """As in PyTorch's tutorial on tangent kernels, but with one Jacobian for both sides."""

    def single(weights: dict[str, Tensor], sample: Tensor) -> Tensor:
        return functional_call(model, weights, (sample[None],))[0]

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    rows = [one.flatten(2) for one in vmap(jacrev(single), (None, 0))(weights, x).values()]
    return torch.stack([torch.einsum("nap,mbp->nmab", one, one) for one in rows]).sum(0)


def products(model: nn.Module, x: Tensor) -> Contenders:
    vector = torch.randn_like(model(x))
    ours: Contenders = {
        "`ntk_vector_product`": lambda: deepinv.ntk_vector_product(model, x, vector)
    }
    if find_spec("curvlinops") is None:
        return ours
    from curvlinops import JacobianLinearOperator, TransposedJacobianLinearOperator

    arguments = model, list(model.parameters()), [(x, vector)]
    push = JacobianLinearOperator(*arguments, check_deterministic=False)
    pull = TransposedJacobianLinearOperator(*arguments, check_deterministic=False)
    return {"curvlinops": lambda: (push @ (pull @ vector.flatten())).view_as(vector), **ours}


def compare(name: str, model: nn.Module, x: Tensor, rounds: int) -> None:
    kernels: Contenders = {
        "`vmap(jacrev)`": lambda: dense_kernel(model, x),
        "`ntk`": lambda: deepinv.ntk(model, x),
    }
    for contenders in (kernels, products(model, x)):
        expected = next(iter(contenders.values()))().detach()
        costs = interleaved(contenders, rounds, x.device)
        first = next(iter(costs.values()))
        for method, cost in costs.items():
            error = (contenders[method]().detach() - expected).norm() / expected.norm()
            speed = f"{first.seconds / cost.seconds:.1f}"
            print(f"| {name} | {method} | {cost} | {speed} | {error:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print("| model | method | ms | peak MB | times faster | relative difference |")
    print("| --- " * 6 + "|")
    with composed("task=ntk", *options.overrides) as (_, networks, context):
        layers = nn.Linear(784, 1000), nn.ReLU(), nn.Linear(1000, 1000), nn.ReLU()
        mlp = context.place(nn.Sequential(*layers, nn.Linear(1000, 10)))
        model = networks["model"].requires_grad_()
        for name, one, size in (("MLP", mlp, (784,)), ("model", model, model.input_size)):
            x = context.precision.place(torch.rand(options.samples, *size))
            compare(name, one, x, options.rounds)


if __name__ == "__main__":
    main()
