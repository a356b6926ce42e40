"""Checkpoints as people save them."""

import argparse
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from deepinv.errors import UserError
from deepinv.models.weights import load_weights
from tests.reference import close, randn, trained


def network(seed, names=("stem", "body", "head")):
    layers = nn.Linear(3, 3), nn.Sequential(nn.BatchNorm1d(3)), nn.Linear(3, 3)
    return trained(nn.Sequential(OrderedDict(zip(names, layers, strict=True))), seed).eval()


def loads_the_same(path, saved, fresh, tolerance=0, **options):
    load_weights(fresh, path, **options)
    close(fresh(randn(4, 3)), saved(randn(4, 3)), tolerance)


RENAMINGS = {
    "plain": "{}.{}",
    "module": "module.{}.{}",
    "compiled-parallel": "_orig_mod.module.{}.{}",
    "parallel-compiled": "module._orig_mod.{}.{}",
    "mid-key": "{}.module._orig_mod.{}",
    "lightning": "model.{}.{}",
    "lightning-compiled": "model._orig_mod.{}.{}",
}


@pytest.mark.parametrize("names", [("stem", "body", "head"), ("module", "submodule", "output")])
@pytest.mark.parametrize("container", [None, "state_dict", "model", "net", "State_Dict"])
@pytest.mark.parametrize("renaming", RENAMINGS)
def test_containers_and_prefixes(tmp_path, names, container, renaming):
    saved = network(0, names)
    state = {
        RENAMINGS[renaming].format(*key.split(".", 1)): tensor
        for key, tensor in saved.state_dict().items()
        if "num_batches" not in key
    }
    extras = {"best": torch.tensor(0.9), "args": argparse.Namespace(lr=1), "optimizer": {}}
    torch.save({container: state, **extras} if container else state, tmp_path / "net.pth")
    loads_the_same(tmp_path / "net.pth", saved, network(1, names))


def test_layers_that_differ_only_by_the_name_module(tmp_path):
    def nested(seed):
        inner = nn.Sequential(OrderedDict(a=nn.Linear(3, 3)))
        return trained(nn.Sequential(OrderedDict(a=nn.Linear(3, 3), module=inner)), seed)

    state = {f"module.{key}": tensor for key, tensor in nested(0).state_dict().items()}
    torch.save(state, tmp_path / "net.pt")
    loads_the_same(tmp_path / "net.pt", nested(0), nested(1))


def test_safetensors_with_shared_tensors(tmp_path):
    saved, fresh = network(0), network(1)
    for model in (saved, fresh):
        model.head.weight = model.stem.weight
    save_model(saved, str(tmp_path / "NET.SAFETENSORS"))
    loads_the_same(tmp_path / "NET.SAFETENSORS", saved, fresh)


@pytest.mark.parametrize("zipped", [False, True])
def test_half_precision_saved_on_a_gpu(tmp_path, zipped):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        state = network(0).half().state_dict()
        torch.save(state, tmp_path / "net.th", _use_new_zipfile_serialization=zipped)
    loads_the_same(tmp_path / "net.th", network(0), network(1), 1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("head.bias"), "1 missing: head.bias"),
        (lambda state: state.update(extra=randn(1)), "1 surplus: extra"),
        (lambda state: state.update({"head.bias": randn(1)}), r"head.bias \(1,\) for \(3,\)"),
        (dict.clear, "holds no tensors"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, change, message):
    state, fresh = dict(network(0).state_dict()), network(1)
    change(state)
    torch.save(state, tmp_path / "net.pt")
    with pytest.raises(UserError, match=f"net.pt.*{message}"):
        load_weights(fresh, tmp_path / "net.pt")
    close(fresh.state_dict(), network(1).state_dict(), 0)


@pytest.mark.parametrize("name", ["net.pt", "net.safetensors"])
def test_damaged_files(tmp_path, name):
    path = tmp_path / name
    (torch.save if name == "net.pt" else save_file)(network(0).state_dict(), path)
    for content, message in (
        (path.read_bytes()[:-50], "is truncated"),
        (b"", "is truncated"),
        (b"<html>404</html>", "is truncated, or is not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a git-lfs pointer"),
    ):
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"{name} {message}"):
            load_weights(network(1), path)


def test_two_sets_of_weights_are_ambiguous(tmp_path):
    torch.save({"model": network(0).state_dict(), "net": network(1).state_dict()}, tmp_path / "a")
    with pytest.raises(UserError, match=r"several sets of weights: \['model'\], \['net'\]"):
        load_weights(network(2), tmp_path / "a")


def test_a_pickle_that_needs_code(tmp_path, refused):
    torch.save({"model": network(0)}, tmp_path / "whole.pt")
    refused(
        "whole.pt needs to run code.*model.trust_pickle=true", f"model.weights={tmp_path}/whole.pt"
    )
    loads_the_same(tmp_path / "whole.pt", network(0), network(1), trust=True)
