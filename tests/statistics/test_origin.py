"""Recorded statistics know their weights and preprocessing, and faults in their data show early."""

import copy
import json
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import deepinv
from deepinv import FeatureStatistics, Statistics, load_statistics, record_statistics
from deepinv.distributed.group import Group
from deepinv.statistics import batches
from deepinv.statistics.batches import Meter, Tally
from tests.reference import close, network, randn

DATA = randn(12, 2, 3, 3)
FED = {"mean": [0.5, 0.5], "std": torch.tensor([1 / 255, 0.25]), "resize": "bilinear"}


def recorded(model=None, data=DATA, **options):
    return record_statistics(model or network(), [data], **{"preprocessing": FED} | options)


@pytest.mark.parametrize("name", ["0.weight", "1.running_var", "3.bias"])
def test_other_weights_are_refused_unless_the_user_asks(name, tmp_path):
    recorded().save(tmp_path / "moments.safetensors")
    targets, model = load_statistics(tmp_path), network().eval()
    model.state_dict()[name].mul_(1.02)
    message = f"other weights: 1 of 14 tensors differ, the first being '{name}'"
    with pytest.raises(ValueError, match=message):
        FeatureStatistics(model, targets=targets)
    with pytest.raises(ValueError, match=message):
        _ = targets + recorded(model)
    assert (targets.for_any_model() + recorded(model))["1"].count == 2 * 12 * 9
    FeatureStatistics(model, targets=targets.for_any_model())


@pytest.mark.parametrize(
    "vary",
    [
        nn.Module.double,
        nn.Module.half,
        nn.Module.bfloat16,
        nn.DataParallel,
        deepinv.convert_sync_batchnorm,
        lambda model: model.to(memory_format=torch.channels_last),
    ],
)
def test_the_same_weights_in_another_form(vary):
    model = nn.Sequential(nn.Conv2d(2, 999, 3), nn.BatchNorm2d(999))
    recorded(model, DATA.float()).check(vary(copy.deepcopy(model)))


def test_other_preprocessing():
    targets = recorded()
    FeatureStatistics(network(), targets=targets, preprocessing={"mean": 0.5, "crop": 0.9})
    targets.check(network(), {"std": (0.0039216, 0.25)})
    with pytest.raises(ValueError, match=r"mean was \[0.5, 0.5\], and is now 0\."):
        FeatureStatistics(network(), targets=targets, preprocessing={"mean": 0})
    with pytest.raises(ValueError, match="resize was bilinear, and is now bicubic"):
        _ = targets + recorded(preprocessing={"resize": "bicubic"})


def test_a_file_of_the_last_release_fits_any_model(tmp_path):
    where = {"layers": ["1", "4"], "at": "input", "views": {}}
    save_file(recorded().tensors(), tmp_path / "old", {"deepinv": json.dumps(where)})
    old = load_statistics(tmp_path / "old")
    FeatureStatistics(network(seed=1), targets=old, preprocessing={"mean": 0})
    close(dict(old + recorded()), dict(recorded(data=torch.cat((DATA, DATA)))))


def test_the_sum_of_shards():
    shards = [recorded(data=part) for part in DATA.split(5)]
    for total in (sum(shards), sum(shards, Statistics()), sum(shards) + Statistics()):
        close(dict(total), dict(recorded()))
        assert (total.at, total.origin) == ("input", shards[0].origin)


def spoiled(bad, read):
    for number in range(1, 41):
        read.append(number)
        yield DATA * (torch.nan if number == bad else 1)


@pytest.mark.parametrize("bad", [1, 3])
def test_a_nan_stops_a_recording_at_once(bad):
    read = []
    with pytest.raises(ValueError, match=f"layer '1' were not finite in batch {bad}$"):
        record_statistics(network(), spoiled(bad, read))
    assert read[-1] == bad


def check_a_nan_on_one_rank():
    rank, read = dist.get_rank(), []
    loader = spoiled(3 if rank == 1 else None, read) if rank else []
    with pytest.raises(ValueError, match=r"on rank 1, .* in batch 3"):
        record_statistics(network(), loader)
    assert len(read) == (17 if rank else 0)


def test_a_nan_on_one_rank_stops_all(ranks):
    ranks.run(check_a_nan_on_one_rank)


def test_progress(capsys, monkeypatch):
    monkeypatch.setattr(batches, "_PROGRESS_SECONDS", 0)
    record_statistics(network(), DATA.split(4), progress=False)
    assert not capsys.readouterr().err
    record_statistics(network(), DATA.split(4))
    assert "3/3" in capsys.readouterr().err


def test_a_resumed_tally_is_the_same_bit_for_bit():
    def total(resume_at):
        with closing(Meter(network().float(), None, per_sample=True)) as meter:
            tally = Tally(meter, Group())
            for index, x in enumerate(DATA.float().split(3)):
                if index == resume_at:
                    state = {key: [own.value] for key, own in tally.state_dict().items()}
                    tally = Tally(meter, Group())
                    tally.load_state_dict(state)
                meter.run(x)
                tally.add([index % 3, 1, -1])
            return tally.total().tensors()

    close(total(resume_at=2), total(resume_at=None), 0)
