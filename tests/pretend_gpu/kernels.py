"""Run each operator on the CPU, but refuse, round and wait where CUDA and NCCL would."""

import traceback
from contextlib import contextmanager
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.memory import META, is_on_gpu, is_pinned, pinned, to_gpu, to_host

aten = torch.ops.aten
_NO_VALUES = {aten._efficientzerotensor, aten._has_compatible_shallow_copy_type}
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_}
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _mapped(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, one) for one in value])
    if type(value) is dict:
        return {key: _mapped(function, one) for key, one in value.items()}
    return value


def _rounded(x, mantissa_bits):
    if x.dtype != torch.float32:
        return x
    unit = 2 ** (23 - mantissa_bits)
    return ((x.view(torch.int32) + unit // 2) & -unit).view(torch.float32)


def _uses_tf32(name):
    if name in _CONVOLUTIONS:
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"


@cache
def _lacks_kernel(func):
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return torch.backends.cuda.is_built() and not has_kernel(func.name(), "CUDA")


def _check_devices(func, args, kwargs, tensors):
    """Beside a GPU's tensors, the host may give only scalars, and indices into them."""
    name = func.overloadpacket
    operands = [args[0], *args[2:3]] if name in _INDEXING else tensors
    is_host_target = (name in _INDEXING or func._schema.is_mutable) and not is_on_gpu(tensors[0])
    if is_host_target or any(x.ndim and not is_on_gpu(x) for x in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if _lacks_kernel(func) or (name in _PRODUCTS and not tensors[0].is_floating_point()):
        raise NotImplementedError(f"{func} is not implemented on CUDA for {tensors[0].dtype}")


def _waits(func, args, kwargs, ends_on_gpu):
    """Whether the host would wait for the GPU's queue to empty."""
    name = func.overloadpacket
    if name in _COPIES:
        source = args[name is aten.copy_]
        if is_on_gpu(source):
            return not ends_on_gpu
        if hasattr(source.untyped_storage(), "is_collected"):  # gloo hands DDP the host's twin
            return False
        is_async = kwargs.get("non_blocking") or args[2:] == (True,)
        return not (is_async and is_pinned(source))
    if name in _INDEXING:
        return any(i is not None and (i.dtype == torch.bool or not is_on_gpu(i)) for i in args[1])
    return name is aten._linalg_check_errors or not _READING_TAGS.isdisjoint(func.tags)


class Gpus(TorchDispatchMode):
    """Two GPUs, of which a process may use one. ``waits`` lists where the host waited for it."""

    def __init__(self):
        super().__init__()
        self.generators = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
        self.current, self.used, self.waits, self.nccl_groups = 0, None, [], set()
        self.tf32_bits, self.is_dispatching = 10, False

    def use(self, device):
        index = self.current if device.index is None else device.index
        if self.used not in (None, index):
            raise RuntimeError(f"cuda:{index} is used beside cuda:{self.used}")
        self.used = index

    @contextmanager
    def _own_generator(self):
        host, own = torch.default_generator, self.generators[self.used]
        before = host.get_state()
        host.set_state(own.get_state())
        yield
        own.set_state(host.get_state())
        host.set_state(before)

    def _collective(self, func, args, tensors):
        boxed = next(one for one in args if isinstance(one, torch.ScriptObject))
        is_nccl = dist.ProcessGroup.unbox(boxed).group_name in self.nccl_groups
        if is_nccl and not all(is_on_gpu(x) and x.is_contiguous() for x in tensors):
            raise RuntimeError(f"NCCL takes only contiguous CUDA tensors, in {func}")
        if not is_nccl and any(map(is_on_gpu, tensors)):
            raise RuntimeError(f"a CUDA tensor goes through gloo, in {func}")
        for x in filter(is_on_gpu, tensors):
            to_host(x).untyped_storage().is_collected = True

    def _compute(self, func, args, kwargs):
        if _uses_tf32(func.overloadpacket):
            exact = 1 if len(args) == 3 or func._schema.is_mutable else 0  # what is added
            args = (*args[:exact], *_mapped(lambda x: _rounded(x, self.tf32_bits), args[exact:]))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        with self._own_generator():
            return func(*args, **kwargs)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.is_dispatching = True
        try:
            with torch._C.DisableTorchFunction():
                return self._run(func, args, kwargs or {})
        finally:
            self.is_dispatching = False

    def _run(self, func, args, kwargs):
        name, tensors = func.overloadpacket, []
        if kwargs.get("pin_memory"):
            return pinned(self._run(func, args, kwargs | {"pin_memory": False}))
        # PyTorch works out the shapes of forward mode's zeros in ``prims``, on true meta tensors.
        if func.is_view or name in _NO_VALUES or func.namespace == "prims":
            return func(*args, **kwargs)
        _mapped(tensors.append, (args, kwargs))
        if func.namespace == "c10d":
            self._collective(func, args, tensors)
        if (wanted := kwargs.get("device")) is not None and wanted.type == "cuda":
            self.use(wanted)
            wanted = META
        has_input = any(map(is_on_gpu, tensors))
        changes_shape = torch.Tag.inplace_view in func.tags and name is not aten.resize_
        if changes_shape or not (has_input or wanted == META):
            return func(*args, **kwargs)

        ends_on_gpu = is_on_gpu(args[0]) if name is aten.copy_ else wanted in (None, META)
        if has_input and name not in _COPIES:
            _check_devices(func, args, kwargs, tensors)
        if _waits(func, args, kwargs, ends_on_gpu):
            own = [one for one in traceback.extract_stack() if "/deepinv/" in one.filename]
            self.waits.append(f"{func} in {own[-1].filename}:{own[-1].lineno}" if own else func)
        twins = {id(x): to_host(x, is_written=name is aten.copy_ and x is args[0]) for x in tensors}
        args, kwargs = _mapped(lambda x: twins[id(x)], (args, kwargs))
        result = self._compute(func, args, kwargs | ({"device": "cpu"} if wanted else {}))
        inputs = {id(twins[id(x)]): x for x in tensors}

        def placed(y):
            if (x := inputs.get(id(y))) is None:
                return to_gpu(y) if ends_on_gpu else y
            return x if x.shape == y.shape else x.set_(to_gpu(y))

        return _mapped(placed, result)
