"""DataParallel's replicas and threads, on the CPU, where PyTorch never makes them."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


def replicate(model):
    """What ``torch.nn.parallel.replicate`` makes: shared hook tables, and no leaf parameters."""
    twins = {module: module._replicate_for_data_parallel() for module in model.modules()}
    copies = {id(x): x.clone() for x in (*model.parameters(), *model.buffers())}
    for module, twin in twins.items():
        twin._modules = {name: twins[child] for name, child in module._modules.items()}
        twin._buffers = {name: copies.get(id(x)) for name, x in module._buffers.items()}
        twin._former_parameters = {k: copies.get(id(x)) for k, x in module._parameters.items()}
        vars(twin).update(twin._former_parameters)
    return twins[model]


def race(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
        return [future.result(timeout=120) for future in futures]


class ThreadedParallel(nn.DataParallel):
    """The real ``DataParallel.forward``, over CPU replicas."""

    def __init__(self, module, replicas):
        nn.Module.__init__(self)
        self.module, self.dim, self.output_device = module, 0, None
        self.device_ids, self.src_device_obj = [0] * replicas, torch.device("cpu")

    def scatter(self, inputs, kwargs, device_ids):
        count = len(inputs[0].chunk(len(device_ids)))
        chunks = [[None] * count if x is None else x.chunk(count) for x in inputs]
        return list(zip(*chunks, strict=True)), [kwargs] * count

    def replicate(self, module, device_ids):
        return [replicate(module) for _ in device_ids]

    def parallel_apply(self, replicas, inputs, kwargs):
        return race(*(lambda f=f, x=x: f(*x) for f, x in zip(replicas, inputs, strict=True)))

    def gather(self, outputs, output_device):
        if isinstance(outputs[0], tuple):
            return tuple(self.gather(part, None) for part in zip(*outputs, strict=True))
        return torch.cat([torch.atleast_1d(output) for output in outputs])


class Meet(nn.Module):
    """Holds each thread until all have come."""

    def __init__(self, barrier):
        super().__init__()
        self.wait = barrier.wait

    def forward(self, x):
        self.wait(timeout=60)
        return x
