"""Slow float64 twins of the fast paths: one process, the whole batch, primitive operations.

Stock normalisation layers cannot serve, because their gradients through a jvp are wrong.
"""

import copy

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def moments(*inputs):
    values = torch.cat([x.double().transpose(0, 1).flatten(1) for x in inputs], dim=1)
    mean = values.mean(1)
    return values.shape[1], mean, ((values - mean[:, None]) ** 2).mean(1)


def divergence(kind, mean, var, running_mean, running_var, eps):
    if kind == "l2":
        return (mean - running_mean).norm() + (var - running_var).norm()
    v, t = var + eps, running_var.double() + eps
    return (0.5 * ((v + (mean - running_mean) ** 2) / t - 1 - (v / t).log())).mean().sqrt()


def statistics(model, run, kind="kl"):
    """Moments and losses by layer name, of the calls that ``run(model)`` makes."""
    layers = {name: one for name, one in model.named_modules() if hasattr(one, "running_var")}
    targets = {k: (one.running_mean.clone(), one.running_var.clone()) for k, one in layers.items()}
    inputs = {}

    def keep(name):
        return lambda _, args: inputs.setdefault(name, []).append(args[0].clone())

    handles = [layer.register_forward_pre_hook(keep(name)) for name, layer in layers.items()]
    run(model)
    for handle in handles:
        handle.remove()
    measured = {name: moments(*calls) for name, calls in inputs.items()}
    return measured, {
        name: divergence(kind, mean, var, *targets[name], getattr(layers[name], "eps", 1e-5))
        for name, (_, mean, var) in measured.items()
    }


def statistics_loss(model, *batches, kind="kl"):
    return sum(statistics(model, lambda f: [f(x) for x in batches], kind)[1].values())


class BatchNorm(_BatchNorm):
    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            count, mean, var = moments(x)
            rate = self.momentum
            self.running_mean = self.running_mean.lerp(mean.detach(), rate)
            self.running_var = self.running_var.lerp(var.detach() * count / (count - 1), rate)
            self.num_batches_tracked = self.num_batches_tracked + 1
        x = (x.movedim(1, -1) - mean) / (var + self.eps).sqrt()
        return (x * self.weight + self.bias).movedim(-1, 1)


def primitive(model):
    """A float64 copy of ``model`` whose BatchNorm is written from primitive operations."""
    model = copy.deepcopy(model).double()
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.__class__ = BatchNorm
    return model


def jvp(model, x, tangent, transform=lambda f, x: f(x)):
    """By two reverse passes, so that it shares nothing with forward mode."""
    if isinstance(tangent, torch.Tensor):
        x = x if x.requires_grad else x.clone().requires_grad_()
        points, tangent = [x], [tangent]
    else:
        points = list(model.parameters())
    output = transform(model, x)
    probe = torch.zeros_like(output, requires_grad=True)
    pulled = torch.autograd.grad(output, points, probe, create_graph=True)
    return output, torch.autograd.grad(pulled, probe, list(tangent), create_graph=True)[0]


def penalty(model, x, tangent, teacher=None):
    slope = jvp(model, x, tangent)[1]
    if teacher is not None:
        slope = slope - jvp(teacher, x, tangent)[1].detach()
    return slope.square().sum() / len(x)


def gradients(loss, tensors):
    return torch.autograd.grad(loss, list(tensors), allow_unused=True, materialize_grads=True)


def log_softmax(f, x):
    logits = f(x)
    return logits - logits.exp().sum(1, keepdim=True).log()


def close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False, check_device=False
    )


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def trained(model, seed=0):
    """``model`` in float64, with seeded weights and statistics that are not the initial ones."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.double().state_dict().items():
        if tensor.is_floating_point():
            low, high = (0.5, 1.5) if name.endswith("running_var") else (-0.7, 0.7)
            tensor.uniform_(low, high, generator=generator)
    return model


def network(seed=0, norm=nn.BatchNorm2d):
    """Maps (N, 2, H, W) to (N, 3), through two normalisation layers."""
    layers = [nn.Conv2d(2, 4, 3, padding=1), norm(4), nn.Tanh(), nn.Conv2d(4, 5, 1), norm(5)]
    head = [nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)]
    return trained(nn.Sequential(*layers, *head), seed)


def _rows(model, x, transform, by_input):
    """One backward pass for each sample and each of its outputs: (samples, outputs, values)."""
    weights = [] if by_input else [one for one in model.parameters() if one.requires_grad]
    rows = []
    for sample in x.split(1):
        sample = sample.clone().requires_grad_(sample.is_floating_point())
        output = model(sample.clone()) if transform is None else transform(model, sample)
        for value in output.flatten():
            found = torch.autograd.grad(
                value, weights or [sample], retain_graph=True, materialize_grads=True
            )
            rows.append(torch.cat([one.to_dense().flatten() for one in found]))
    return torch.stack(rows).unflatten(0, (len(x), -1))


def jacobian(model, x, transform=None):
    return _rows(model, x, transform, by_input=True)


def ntk(model, x1, x2=None, kind="full", transform=None):
    left, right = (_rows(model, x, transform, False) for x in (x1, x1 if x2 is None else x2))
    patterns = {"full": "nap,mbp->nmab", "diagonal": "nap,map->nma", "trace": "nap,map->nm"}
    return torch.einsum(patterns[kind], left, right)
