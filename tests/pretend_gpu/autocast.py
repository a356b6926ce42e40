"""The casts of CUDA's autocast, from ``ATen/autocast_mode.h``. They differ from the CPU's."""

import warnings

import torch
from torch import Tensor

from tests.pretend_gpu.memory import is_on_gpu

_HALF = """conv1d conv2d conv3d conv_transpose2d.input convolution prelu addmm addmv matmul einsum
    mm mv linalg_vecdot linear baddbmm bmm scaled_dot_product_attention"""
_FLOAT = """exp expm1 log log2 log1p reciprocal rsqrt pow.Tensor_Scalar pow.Tensor_Tensor softplus
    layer_norm native_layer_norm group_norm cosine_similarity nll_loss nll_loss2d kl_div l1_loss
    mse_loss binary_cross_entropy_with_logits logsumexp upsample_nearest2d upsample_bilinear2d
    softmax.int log_softmax.int cumsum linalg_vector_norm sum sum.dim_IntList"""
_WIDEST = "addcdiv addcmul dot grid_sampler index_put tensordot scatter_add"
_KEY = torch._C.DispatchKey.AutocastCUDA


def _is_cast(x):
    is_float = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return is_float and is_on_gpu(x)


def _cast(x, dtype):
    if isinstance(x, list):
        return [_cast(one, dtype) for one in x]
    return x.to(dtype) if _is_cast(x) else x


def _kernel(name, dtype_of):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(*args, **kwargs):
        dtype = dtype_of(args)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
            return operator(*(_cast(one, dtype) for one in args), **kwargs)

    return kernel


def install():
    """Returns the library, which must be kept."""

    def half(_):
        return torch.get_autocast_dtype("cuda")

    def widest(args):
        return torch.float32 if any(_is_cast(x) and x.itemsize == 4 for x in args) else half(args)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of replacing PyTorch's kernels
        for names, rule in ((_HALF, half), (_FLOAT, lambda _: torch.float32), (_WIDEST, widest)):
            for name in names.split():
                library.impl(name, _kernel(name, rule), _KEY.name)
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
    return library
