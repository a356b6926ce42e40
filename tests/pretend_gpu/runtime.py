"""Make ``torch.cuda``, ``torch.distributed`` and each tensor answer as on a machine with GPUs."""

from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend_gpu import autocast, cudnn, memory
from tests.pretend_gpu.kernels import Gpus
from tests.pretend_gpu.memory import META, Allocation, is_on_gpu

_BASE = torch._C.TensorBase
_RANDOM_IMPORTS = "_lazy_init", "current_device", "device_count", "is_initialized"
_keep_autocast = cache(autocast.install)


def _cuda(gpus):
    def exchange(index):
        before, gpus.current = gpus.current, gpus.current if index < 0 else index
        return before

    return {
        "_lazy_init": lambda: None,
        "_exchange_device": exchange,
        "_maybe_exchange_device": exchange,
        "current_device": lambda: gpus.current,
        "default_generators": gpus.generators,
        "device_count": lambda: len(gpus.generators),
        "empty_cache": lambda: None,
        "get_device_capability": lambda device=None: (8, 0),
        "get_device_name": lambda device=None: "a pretend GPU",
        "get_device_properties": lambda device=None: SimpleNamespace(major=8, total_memory=2**34),
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "is_initialized": lambda: True,
        "max_memory_allocated": lambda device=None: Allocation.peak,
        "memory_allocated": lambda device=None: Allocation.live,
        "reset_peak_memory_stats": lambda device=None: setattr(Allocation, "peak", Allocation.live),
        "set_device": lambda device: exchange(torch.cuda._get_device_index(device)),
        "synchronize": lambda device=None: gpus.waits.append("synchronize"),
    }


def _tensor(gpus):
    def device(x):
        is_cuda = is_on_gpu(x) and not gpus.is_dispatching
        return torch.device("cuda", gpus.used) if is_cuda else _BASE.device.__get__(x)

    def to(x, *args, copy=False, **kwargs):
        where, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if where is not None and where.type == "cuda":
            gpus.use(where)
            where = META
        return _BASE.to(x, where, dtype, non_blocking, copy=copy, memory_format=layout)

    def cuda(x, device=None, **kwargs):
        where = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return to(x, where, **kwargs)

    def as_tensors(x, index):
        """PyTorch would make a list into a meta tensor, out of the dispatcher's sight."""
        if type(index) is tuple:
            return tuple(as_tensors(x, one) for one in index)
        is_list = type(index) in (list, range) and all(isinstance(one, int) for one in index)
        return torch.tensor(index, dtype=None if index else torch.long) if is_list else index

    def reduce(x, protocol, stock=Tensor.__reduce_ex__):
        if is_on_gpu(x):
            raise RuntimeError("a pickled CUDA tensor would land on its sender's GPU")
        return stock(x, protocol)

    return {
        "device": property(device),
        "is_cuda": property(is_on_gpu),
        "is_meta": False,
        "to": to,
        "cuda": cuda,
        "pin_memory": lambda x: memory.pinned(x.clone()),
        "is_pinned": memory.is_pinned,
        "data_ptr": lambda x: x.untyped_storage().data_ptr() + x.storage_offset() * x.itemsize,
        "new_tensor": lambda x, data, **more: torch.tensor(
            data, **{"dtype": x.dtype, "device": x.device} | more
        ),
        "__getitem__": lambda x, index: _BASE.__getitem__(x, as_tensors(x, index)),
        "__setitem__": lambda x, index, new: _BASE.__setitem__(x, as_tensors(x, index), new),
        "__reduce_ex__": reduce,
    }


def _made_on_host(make):
    def made(data, dtype=None, device=None, requires_grad=False):
        x = make(data, dtype=dtype).to(device)
        return x.requires_grad_() if requires_grad else x

    return made


def _distributed(gpus):
    """A group that is asked to be NCCL's is gloo's, under NCCL's rules."""

    def init_process_group(backend, stock=dist.init_process_group, **options):
        stock("gloo", **options)
        gpus.nccl_groups = {dist.group.WORLD.group_name} if backend == "nccl" else set()

    def backend(group=None):
        return "nccl" if (group or dist.group.WORLD).group_name in gpus.nccl_groups else "gloo"

    def device_for_objects(group=None):
        return "cuda" if backend(group) == "nccl" else "cpu"

    return [
        (dist, {"init_process_group": init_process_group, "get_backend": backend}),
        (dist.distributed_c10d, {"_get_object_coll_device": device_for_objects}),
    ]


def _patches(gpus):
    pointer = torch._C.StorageBase.data_ptr
    return [
        (torch.cuda, _cuda(gpus)),
        (torch.cuda.random, {key: _cuda(gpus)[key] for key in _RANDOM_IMPORTS}),
        (torch.accelerator, {"current_accelerator": lambda check_available=False: None}),
        (torch, {name: _made_on_host(getattr(torch, name)) for name in ("tensor", "as_tensor")}),
        (torch._VF, {name: cudnn.with_cudnn_rule(getattr(torch, name)) for name in cudnn.KERNELS}),
        (torch, {"_use_cudnn_rnn_flatten_weight": lambda: False}),
        (Tensor, _tensor(gpus)),
        (torch.UntypedStorage, {"data_ptr": lambda one: pointer(getattr(one, "twin", one))}),
        *_distributed(gpus),
    ]


@contextmanager
def pretend_gpus():
    """Yields the ``Gpus``. Some changes to PyTorch outlast it, so use a process of its own."""
    _keep_autocast()
    gpus, stack = Gpus(), ExitStack()

    def patch():
        for owner, members in _patches(gpus):
            stack.enter_context(mock.patch.multiple(owner, **members))

    def unpatched(export):
        """Exporters trace a copy on the CPU, with meta tensors of their own."""

        @wraps(export)
        def call(*args, **kwargs):
            if Tensor.is_meta is not False:  # one exporter calls another
                return export(*args, **kwargs)
            stack.close()
            try:
                with _disable_current_modes():
                    return export(*args, **kwargs)
            finally:
                patch()

        return call

    exporters = {
        name: unpatched(getattr(torch.export, name)) for name in ("export", "save", "load")
    }
    with (
        mock.patch.multiple(torch.export, **exporters),
        mock.patch.object(torch.onnx, "export", unpatched(torch.onnx.export)),
        stack,
        gpus,
    ):
        patch()
        yield gpus
