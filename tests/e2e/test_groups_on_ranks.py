"""An inversion's files do not depend on which rank makes a group, or on where the job was cut."""

from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from deepinv.distributed.group import Group
from deepinv.runs import image_writer
from deepinv.synthesis import engine
from tests import tiny
from tests.commands import metrics, train
from tests.ranks import subgroups
from tests.resuming import cut_off, files, results

# Seven groups, of which some have three images and some four.
JOB = ["task=invert", *tiny.TEACHER, "task.images=26", "task.batch_size=4", "task.steps=4"]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("alone"), *JOB)
    return files(folder / "images")


def on_ranks(size, folder, overrides, saves=None):
    """The job on the first ``size`` of the test's ranks. With ``saves``, it is killed."""
    group = Group.of(subgroups[size])
    with mock.patch.object(Group, "of", lambda _=None, sync=True, *__: group if sync else Group()):
        if saves is None:
            train(folder, *overrides)
        else:
            assert not cut_off(folder, overrides, saves)


@pytest.mark.parametrize("size", [2, 3])
def test_the_same_files_on_any_ranks(size, expected, ranks, tmp_path):
    ranks.run(on_ranks, size, tmp_path, JOB, size=size)
    assert len(expected) == 26 and files(tmp_path / "images") == expected
    assert metrics(tmp_path)[-1]["step"] == 7 * 4
    assert f"throughput/rank_{size - 1}/memory_gb" in metrics(tmp_path)[-1]


def test_the_same_files_after_kills_and_resumes_on_other_ranks(expected, ranks, tmp_path):
    job = [*JOB, "checkpoint_every=1"]
    ranks.run(on_ranks, 3, tmp_path, job, 2, size=3)  # three groups are half done
    ranks.run(on_ranks, 2, tmp_path, job, 1, size=2)  # two of them get further
    assert not cut_off(tmp_path, job, 4)
    ranks.run(on_ranks, 3, tmp_path, job, size=3)
    assert files(tmp_path / "images") == expected
    steps = [row["step"] for row in metrics(tmp_path)]
    assert steps == sorted(set(steps)) and steps[-1] == 7 * 4


def test_a_pass_of_several_groups_is_made_again_after_a_kill(tmp_path):
    job = [*JOB, "task.micro_batch=12"]
    train(tmp_path / "whole", *job)
    assert not cut_off(tmp_path / "cut", job, 6)
    train(tmp_path / "cut", *job)
    assert files(tmp_path / "cut/images") == files(tmp_path / "whole/images")
    assert metrics(tmp_path / "cut")[-1]["step"] == 7 * 4


def test_a_long_pass_of_several_groups_is_saved(tmp_path, monkeypatch):
    job = [*JOB, "task.micro_batch=12", "log_every=1"]
    train(tmp_path / "whole", *job)
    monkeypatch.setattr(engine, "_MIN_STEPS_TO_SAVE_STACKS", 1)
    starts = next(count for count in range(1, 20) if cut_off(tmp_path / "cut", job, 1))
    assert starts > 12  # one for each step, so none was repeated
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


def test_groups_from_several_ranks_wait_through_more_kills_on_one(ranks, tmp_path):
    job = [*JOB, "precision=fp64"]
    train(tmp_path / "whole", *job)
    ranks.run(on_ranks, 3, tmp_path / "cut", job, 2, size=3)
    assert not cut_off(tmp_path / "cut", [*job, "task.micro_batch=8"], 1)  # the third group waits
    train(tmp_path / "cut", *job, "task.micro_batch=16")
    assert files(tmp_path / "cut/images") == files(tmp_path / "whole/images")


def written_by(folder, is_shared):
    write, written = image_writer.write_durably, []

    def watched(path, content):
        written.append(path)
        write(path, content)

    exists = Path.exists
    is_blind = dist.get_rank() > 0 and not is_shared
    with (
        mock.patch.object(image_writer, "write_durably", watched),
        mock.patch.object(
            Path, "exists", lambda x: exists(x) and not (is_blind and folder in x.parents)
        ),
    ):
        train(folder, *JOB)
    assert len(written) == ([10, 8, 8] if is_shared else [26, 0, 0])[dist.get_rank()]


@pytest.mark.parametrize("is_shared", [True, False])
def test_each_rank_writes_its_own_files_if_it_sees_the_folder(is_shared, expected, ranks, tmp_path):
    ranks.run(written_by, tmp_path, is_shared)
    assert files(tmp_path / "images") == expected
