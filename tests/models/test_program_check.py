"""Opening a ``.pt2`` file runs no code from it."""

import json
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
import torch
from torch import nn

from deepinv.errors import UserError
from deepinv.models.program import load_program


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.constant = nn.Conv2d(1, 2, 3), torch.full((1,), 2.0)

    def forward(self, x):
        y = self.conv(x) * self.constant
        with torch.no_grad():
            return {"a (b)": y, "halves": y.reshape(2 * x.shape[0], -1)}


class Touch:
    """Unpickling it makes a file."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture(scope="module")
def saved():
    network, file = Network(), BytesIO()
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(network, (torch.rand(2, 1, 4, 4),), dynamic_shapes=shapes)
    torch.export.save(program, file)
    return network, file.getvalue()


def pickled():
    file = BytesIO()
    torch.save(Touch(), file)
    return file.getvalue()


def changed(file, changes):
    """``changes`` has new contents by name, or pairs of texts to replace."""
    result = BytesIO()
    with zipfile.ZipFile(BytesIO(file)) as source, zipfile.ZipFile(result, "w") as target:
        members = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
        for name, change in changes.items():
            if isinstance(change, tuple):
                assert change[0].encode() in members[name]
                change = members[name].replace(*map(str.encode, change), 1)
            members[name] = change
        for name, content in members.items():
            target.writestr(f"archive/{name}", content)
    return result.getvalue()


GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
CHANGES = {
    "inputs": {"data/sample_inputs/model.pt": pickled()},
    "old weights": {"data/weights/model.pt": pickled()},
    "weight": {
        WEIGHTS: ('"use_pickle": false', '"use_pickle": true'),
        "data/weights/weight_0": pickled(),
    },
    "library": {"data/aotinductor/model/model.so": b""},
    "formula": {GRAPH: ('"Symbol(', "\"open('ran', 'w') and Symbol(")},
    "operator": {GRAPH: ("torch.ops.aten.conv2d.default", "torch.os.mkdir")},
    "name": {
        GRAPH: ('"forward_arg_names": ["x"]', "\"forward_arg_names\": [\"x=open('ran','w')\"]")
    },
    "container": {GRAPH: ("builtins.dict", "collections.defaultdict")},
}


def test_an_ordinary_program_loads(saved):
    network, file = saved
    x = torch.rand(3, 1, 4, 4)
    torch.testing.assert_close(load_program(file, is_trusted=False).module()(x), network(x))


@pytest.mark.parametrize("place", CHANGES)
def test_a_program_that_could_run_code_is_refused(place, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="pass trust_candidate=true"):
        load_program(changed(saved[1], CHANGES[place]), is_trusted=False)
    assert not (tmp_path / "ran").exists()


def test_a_trusted_program_is_not_checked(saved):
    file = changed(saved[1], {"notes.json": json.dumps("(").encode()})
    assert load_program(file, is_trusted=True).state_dict.keys() == saved[0].state_dict().keys()
