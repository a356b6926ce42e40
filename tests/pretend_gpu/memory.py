"""To PyTorch's C++ side a pretend GPU's tensor is a meta tensor. Its storage has a host twin."""

import torch

META = torch.device("meta")


class Allocation:
    """Counts the bytes of a storage for as long as that lives."""

    live = peak = 0

    def __init__(self, size):
        self.size = size
        Allocation.live += size
        Allocation.peak = max(Allocation.peak, Allocation.live)

    def __del__(self):
        type(self).live -= self.size


def is_on_gpu(x):
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.is_meta.__get__(x)


def to_host(x, *, is_written=False):
    """A CPU tensor that shares the values of ``x``."""
    if not is_on_gpu(x):
        return x
    if x._is_zerotensor():
        return torch.zeros(x.shape, dtype=x.dtype)
    storage = x.untyped_storage()
    if not hasattr(storage, "twin"):
        if storage.nbytes() and not is_written:
            raise NotImplementedError("a tensor reached the pretend GPU without its values")
        _attach(storage, torch.UntypedStorage(storage.nbytes()))
    return _view(storage.twin, x, "cpu")


def to_gpu(x):
    """The inverse of ``to_host``."""
    storage = torch.UntypedStorage(x.untyped_storage().nbytes(), device=META)
    _attach(storage, x.untyped_storage())
    return _view(storage, x, META)


def _attach(storage, twin):
    storage.twin, storage.allocation = twin, Allocation(twin.nbytes())


def _view(storage, like, device):
    empty = torch.empty(0, dtype=like.dtype, device=device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def is_pinned(x):
    return hasattr(x.untyped_storage(), "is_page_locked")


def pinned(x):
    x.untyped_storage().is_page_locked = True
    return x
