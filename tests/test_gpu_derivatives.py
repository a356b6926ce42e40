"""What only a real GPU shows of derivatives and equality checks: TF32, autocast and replicas."""

import pytest
import torch
from torch import nn

import deepinv
from deepinv.execution.precision import exact_fp32
from deepinv.modules.batchnorm_folding import with_folded_batchnorm
from tests import reference as ref
from tests.autocast import UNDER_AUTOCAST, check_autocast
from tests.reference import close, gradients, network, randn, relative_error, trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def wide():
    """Wide enough for cuDNN to choose TF32 kernels."""
    layers = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Softsign(), nn.Conv2d(64, 2, 14)
    model = nn.Sequential(*layers).double().eval()
    model[1].running_var.uniform_(0.5, 1.5)
    return model, randn(4, 64, 16, 16)


def test_checks_and_kernels_are_in_true_float32():
    model, x = wide()
    output, kernel = model(x), ref.ntk(model, x)
    model, x = model.float().cuda(), x.float().cuda()
    with torch.autocast("cuda"), exact_fp32():
        assert relative_error(model(x).cpu(), output) < 2e-5
    assert relative_error(deepinv.ntk(model, x).cpu(), kernel) < 2e-5
    assert isinstance(with_folded_batchnorm(model.requires_grad_(False), x)[1], nn.Identity)


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_a_jvp_under_autocast_gives_the_models_output(name):
    check_autocast(name, "cuda")


def test_a_generator_with_stock_batchnorm_before_data_parallel():
    generator = trained(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))).cuda()
    model, z, v = network().eval().cuda(), randn(4, 2, 3, 3).cuda(), randn(4, 2, 3, 3, seed=1)
    parallel = nn.DataParallel(model, device_ids=[0, 1 % torch.cuda.device_count()])
    penalties = [deepinv.jvp_penalty(one, generator(z), v) for one in (parallel, model)]
    close(*(gradients(penalty, generator.parameters()) for penalty in penalties))
