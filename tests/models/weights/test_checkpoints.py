"""Checkpoints as people save them."""

import argparse
import datetime
import gzip
import pickle
import sys
import uuid
from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

from deepinv.errors import UserError
from deepinv.models.weights.loading import load_weights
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
    "fsdp": "{}._fsdp_wrapped_module._checkpoint_wrapped_module.{}",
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
        (lambda state: state.update({"head.bias": randn(3).char()}), "1 quantized: head.bias"),
        (lambda state: state.update({"head.bias": randn(3).to("meta")}), "without values: head"),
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


def under(prefix, seed):
    return {prefix + key: tensor for key, tensor in network(seed).state_dict().items()}


@pytest.mark.parametrize(
    ("content", "usual", "other", "key"),
    [
        (
            {"state_dict_ema": under("", 1), "state_dict": under("module.", 0)},
            "state_dict",
            "state_dict_ema",
            "state_dict_ema",
        ),
        (under("ema.module.", 1) | under("model.", 0), "model", "ema", "ema.module."),
        (
            {"state_dict": under("model_ema.", 1) | under("model.", 0)},
            "state_dict.model",
            "state_dict.model_ema",
            "Model_EMA",
        ),
        (
            {"model": under("", 0), "ema": {"model": under("", 1), "decay": torch.ones(())}},
            "model",
            "ema.model",
            "ema",
        ),
        (under("", 0) | {"swa": under("module.", 1)}, "the top level", "swa", "swa"),
    ],
)
def test_the_set_that_is_taken_is_named(tmp_path, capsys, content, usual, other, key):
    torch.save(content, path := tmp_path / "net.ckpt")
    loads_the_same(path, network(0), network(2))
    (line,) = capsys.readouterr().err.splitlines()
    assert f"under {usual}, and not those under {other}. weights_key chooses" in line
    loads_the_same(path, network(1), network(2), key=key)
    assert f"under {other}, and not those under {usual}" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"weights_key=best.*{other}"):
        load_weights(network(2), path, key="best")


@pytest.mark.parametrize("names", [("model", "net"), ("student", "teacher")])
def test_two_equally_likely_sets_are_ambiguous(tmp_path, names):
    torch.save({name: under("", seed) for seed, name in enumerate(names)}, tmp_path / "a")
    with pytest.raises(
        UserError, match=f"several sets of weights: {', '.join(names)}.*weights_key"
    ):
        load_weights(network(2), tmp_path / "a")
    loads_the_same(tmp_path / "a", network(1), network(2), key=names[1])


def test_a_damaged_set_is_not_replaced_by_another(tmp_path):
    content = {"state_dict": under("", 0), "state_dict_ema": under("", 1)}
    del content["state_dict_ema"]["body.0.running_var"]
    torch.save(content, tmp_path / "a")
    with pytest.raises(UserError, match=r"under state_dict_ema.*1 missing: body\.0\.running_var"):
        load_weights(network(2), tmp_path / "a", key="state_dict_ema")


@pytest.mark.parametrize(
    ("prefix", "extra"),
    [
        ("model.", "criterion.weight"),
        ("backbone.module.", "class_prior"),
        ("", "loss_fn.pos_weight"),
        ("module.", "n_averaged"),
    ],
)
def test_what_is_not_the_models_is_left_out_and_named(tmp_path, capsys, prefix, extra):
    moments = {"state": {0: {"exp_avg": randn(3)}}}
    state = under(prefix, 0) | {extra: randn(3)}
    torch.save({"state_dict": state, "optimizer_states": [moments]}, tmp_path / "a")
    loads_the_same(tmp_path / "a", network(0), network(1))
    assert f"left out {extra}, which" in capsys.readouterr().err


def test_a_deeper_model_is_not_cut_short(tmp_path):
    torch.save(under("model.", 0) | {"model.body.1.weight": randn(3)}, tmp_path / "a")
    with pytest.raises(UserError, match=r"1 surplus: body\.1\.weight"):
        load_weights(network(1), tmp_path / "a")


def test_numpy_scores_and_paths_beside_the_weights(tmp_path):
    notes = {"best": np.float64(0.9), "curve": np.ones(3), "args": argparse.Namespace(out=tmp_path)}
    torch.save({"model": under("", 0), **notes}, tmp_path / "a")
    loads_the_same(tmp_path / "a", network(0), network(1))


NOTES = {
    "version": torch.__version__,
    "date": datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc),
    "duration": datetime.timedelta(hours=3),
    "history": defaultdict(list, loss=[0.5, np.float32(0.4)]),
    "recent": deque([0.5, 0.4], maxlen=2),
    "settings": SimpleNamespace(epochs=range(3), frozen=frozenset("ab"), id=uuid.UUID(int=1)),
    "hydra": OmegaConf.create({"lr": 0.1, "steps": [1, 2], "model": {"name": "a"}}),
    "random": np.random.RandomState(0).get_state(),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("note", NOTES)
def test_harmless_values_beside_the_weights(tmp_path, note, zipped):
    content = {"model": under("", 0), note: NOTES[note]}
    torch.save(content, tmp_path / "a", _use_new_zipfile_serialization=zipped)
    loads_the_same(tmp_path / "a", network(0), network(1))


def test_weights_in_the_dict_class_of_a_library_that_is_not_installed(tmp_path):
    easy_dict = type("EasyDict", (dict,), {"__module__": "easydict"})
    content = easy_dict(model=under("", 0), lr=0.1)
    vars(content).update(content)
    with mock.patch.dict(sys.modules, easydict=SimpleNamespace(EasyDict=easy_dict)):
        torch.save(content, tmp_path / "a")
    loads_the_same(tmp_path / "a", network(0), network(1))


def test_sparse_weights_and_a_profilers_counters(tmp_path):
    state = under("", 0) | {"total_ops": randn(1), "stem.total_params": randn(1)}
    torch.save(state | {"stem.weight": state["stem.weight"].to_sparse()}, tmp_path / "a")
    loads_the_same(tmp_path / "a", network(0), network(1))


def test_the_format_does_not_depend_on_the_suffix(tmp_path):
    save_file(under("", 0), tmp_path / "net.bin")
    torch.save((under("", 0), 7), tmp_path / "net.safetensors")
    for name in ("net.bin", "net.safetensors"):
        loads_the_same(tmp_path / name, network(0), network(1))


def save_onnx(path):
    graph = onnx.helper.make_graph([], "net", [], [])
    onnx.save(onnx.helper.make_model(graph), path, "protobuf")


def save_program(path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(network(0), (randn(2, 3),)), file)


def save_arrays(path):
    with path.open("wb") as file:
        np.savez(file, weight=np.ones(3))


@pytest.mark.parametrize(
    ("write", "message", "loads_if_trusted"),
    [
        (save_onnx, "an ONNX model.*=onnx", False),
        pytest.param(save_program, r"a torch\.export program", False, marks=pytest.mark.slow),
        (lambda path: torch.jit.script(network(0)).save(path), "TorchScript.*trust_pickle", True),
        (partial(torch.save, under("", 0), pickle_protocol=4), "protocol 4.*trust_pickle", True),
        (
            partial(
                torch.save, under("", 0), pickle_protocol=5, _use_new_zipfile_serialization=False
            ),
            "protocol 5.*trust_pickle",
            True,
        ),
        (lambda path: path.write_bytes(pickle.dumps(under("", 0), 4)), "a plain pickle", False),
        (lambda path: path.write_bytes(gzip.compress(b"weights")), "Unpack it", False),
        (save_arrays, r"zip archive.*weight\.npy", False),
    ],
)
def test_other_kinds_of_file_are_named(tmp_path, write, message, loads_if_trusted):
    write(path := tmp_path / "net.pt")
    for trust in (False, True):
        if trust and loads_if_trusted:
            loads_the_same(path, network(0), network(1), trust=True)
            continue
        with pytest.raises(UserError, match=message):
            load_weights(network(1), path, trust=trust)


def test_a_pickle_that_needs_code(tmp_path, refused):
    torch.save({"model": network(0)}, tmp_path / "whole.pt")
    refused(
        "whole.pt needs to run code.*model.trust_pickle=true", f"model.weights={tmp_path}/whole.pt"
    )
    loads_the_same(tmp_path / "whole.pt", network(0), network(1), trust=True)
