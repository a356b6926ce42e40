"""Models with an LSTM or a GRU on a GPU, where cuDNN has no backward pass in evaluation mode."""

import pickle

import pytest
import torch
from torch import nn

import deepinv
from tests.reference import close, randn, trained

FED = {"input_size": (1, 4, 4), "mean": 0.5, "std": 0.25, "progress": False}


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU())
        self.neck = nn.Conv2d(12, 4, (3, 4))  # leaves one step, since a pretend GPU is slow
        self.rnn = kind(4, 3, num_layers=2, dropout=0.5, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 3)

    def forward(self, x):
        steps, _ = self.rnn(self.neck(self.stem(x)).mean(2).mT)
        return self.head(self.norm(steps[:, -1]))


def reader(kind=nn.LSTM):
    torch.manual_seed(0)
    return trained(Reader(kind)).double().eval()


def backward_passes(_):
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        model, images = reader(kind).cuda(), randn(2, 1, 4, 4).cuda()
        with pytest.raises(RuntimeError, match="can only be called in training mode"):
            model(images).sum().backward()
        model.train()(images).sum().backward()


def test_the_pretend_gpu_has_cudnns_rule(pretend):
    pretend.on_gpus(backward_passes)


def invert(model):
    return deepinv.invert(model, 2, **FED, steps=2, precision="fp64")[0]


def prune(model):
    short = {"images": 4, "synthesis_steps": 1, "steps": 2, "batch_size": 4, "eval_holdout": 0}
    return deepinv.prune(model, **FED, **short, precision="fp64").model.state_dict()


def distill(model):
    student = reader(nn.GRU).to(model.head.weight.device)
    student.rnn.dropout = 0.0  # a GPU draws other random numbers
    short = {"images": 4, "synthesis_steps": 1, "steps": 2, "batch_size": 4, "eval_holdout": 0}
    short["hardware_gpus"] = 0  # the same plan on both
    return deepinv.distill(model, student, **FED, **short, precision="fp64").model.state_dict()


def ntk(model):
    return deepinv.ntk(model, randn(2, 1, 4, 4).to(model.head.weight.device))


def on_the_gpu(_, work, path):
    model = reader().cuda()
    attributes = set(vars(model.rnn))
    result = torch.utils._pytree.tree_map(torch.Tensor.cpu, work(model))
    assert set(vars(model.rnn)) == attributes
    assert torch.backends.cudnn.enabled
    path.write_bytes(pickle.dumps(result))


@pytest.mark.slow
@pytest.mark.parametrize("work", [invert, prune, distill, ntk])
def test_a_gpu_gives_the_result_of_the_cpu(work, pretend, tmp_path):
    pretend.on_gpus(on_the_gpu, work, tmp_path / "result")
    close(pickle.loads((tmp_path / "result").read_bytes()), work(reader()), 1e-6)


def quantized_file(_, folder):
    model = reader().float().cuda()
    deepinv.quantize(model, **FED, images=4, steps=2, eval_holdout=0).save(folder)


@pytest.mark.slow
def test_the_exported_file_has_the_stock_operator(pretend, tmp_path):
    onnx = pytest.importorskip("onnx")
    pretend.on_gpus(quantized_file, tmp_path)
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert operators.count("LSTM") == 2
