"""The collectives of one step of each task, and the bytes of one rank's part in them."""

from unittest import mock

import pytest
import torch.distributed as dist

from deepinv.runs import checkpoint_manager
from tests.commands import train
from tests.traffic import Traffic, per_step

QUIET = ["log_every=999", "eval.every=999", "checkpoint_every=999"]
DISTILL = ["task.batch_size=6", "synthesis.batch_size=3", "synthesis.steps=1"]
DISTILL += ["synthesis.warmup_rounds=0", "task.images=6"]  # test_student_step has a sharded pool
INVERT = ["task.images=3", "task.batch_size=3"]

STOP = 24  # a rank's signal, whether a checkpoint is due, and when to ask again
STATISTICS = 8 * (5 + 2 * (16 + 32 + 48 + 1176 + 128))  # the teacher's counts, means and variances
STUDENT_NORMS = 4 * (6 + 2 * (16 + 32 + 32 + 48 + 32 + 64))
HINTS = 4 * (25 * (25 + 24) + 33 * (33 + 32))  # the normal equations of two adapters
TEACHER_NORMS = STATISTICS // 2

JOBS = {
    "invert": (["task=invert", *INVERT], [(1, STATISTICS), (1, STATISTICS), (1, STOP)]),
    "invert in micro-batches": (
        ["task=invert", "task.images=6", "task.batch_size=6", "task.micro_batch=1"],
        [(1, STATISTICS), (1, STATISTICS), (1, STOP)],
    ),
    "invert with a group for each rank": (
        ["task=invert", "task.images=6", "task.batch_size=2"],
        [None, None, (1, STOP)],
    ),
    "calibrate": (["task=calibrate", *INVERT], [(1, STATISTICS), (1, STATISTICS), (1, STOP)]),
    "distill": (
        [*DISTILL, "jvp.kind=none"],
        [(6, STUDENT_NORMS), (6, STUDENT_NORMS), (3, 4 * 58970 + HINTS + STOP)],
    ),
    "distill with the jvp": (
        [*DISTILL, "jvp.every=1"],
        [(6, 2 * STUDENT_NORMS), (6, 2 * STUDENT_NORMS), (3, 4 * 58970 + HINTS + STOP)],
    ),
    "pretrain": (
        ["task=pretrain", "task.batch_size=6", "task.data=IDX"],
        [(5, TEACHER_NORMS), (5, TEACHER_NORMS), (2, 4 * 183562 + STOP)],
    ),
}


def flows(folder, overrides, lengths):
    runs = []
    for steps, length in lengths.items():
        asks_at_every_step = mock.patch.object(checkpoint_manager, "_SECONDS_BETWEEN_POLLS", 0)
        with asks_at_every_step, Traffic(dist.get_world_size()) as traffic:
            train(folder / str(steps), *QUIET, *overrides, length)
        runs.append((traffic, steps))
    return per_step(runs)


def check(folder, overrides, lengths, expected):
    found = flows(folder, overrides, lengths)
    wanted = {k: v for k, v in zip(("gather", "scatter", "sum"), expected, strict=True) if v}
    assert found.keys() == wanted.keys(), found
    for kind, (calls, size) in wanted.items():
        # Logged figures are pickled, to a length that varies by a few bytes.
        assert found[kind] == (calls, pytest.approx(size, abs=16 * (kind == "gather"))), found


@pytest.mark.parametrize("name", JOBS)
def test_a_step(name, ranks, tmp_path, idx_folder):
    overrides, expected = JOBS[name]
    overrides = [word.replace("IDX", str(idx_folder)) for word in overrides]
    lengths = {steps: f"task.steps={steps}" for steps in (2, 4)}
    ranks.run(check, tmp_path, [*overrides, f"eval.data={idx_folder}"], lengths, expected)


def test_a_batch_of_inspect(ranks, tmp_path, idx_folder):
    """The ranks also tell each other that their files opened, which takes two small gathers."""
    lengths = {2: "task.batch_size=20", 4: "task.batch_size=10"}
    expected = [(3, STATISTICS + 28), None, (1, STOP)]
    ranks.run(check, tmp_path, ["task=inspect", f"task.data={idx_folder}"], lengths, expected)


def test_a_logit_of_ntk(ranks, tmp_path):
    """The kernel is summed, and each step is logged."""
    lengths = {2: "task.classes=[0,1]", 4: "task.classes=[0,1,2,3]"}
    expected = [(4, 100), None, (2, 4 * 6 * 6 + STOP)]
    ranks.run(check, tmp_path, ["task=ntk", "task.images=6"], lengths, expected)
