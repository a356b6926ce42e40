"""Ratios are tried side by side, and no model is exported twice."""

import itertools
from unittest import mock

import pytest

import deepinv
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group
from deepinv.errors import UserError
from deepinv.execution.progress import Silent
from deepinv.jobs import side_by_side as lone_work
from deepinv.jobs.ratio_search import RATIOS, RatioSearch, chances_of_visit
from deepinv.jobs.side_by_side import side_by_side
from deepinv.jobs.stages import export
from deepinv.models.onnx import graphs
from tests import tiny
from tests.commands import no_exports

FED = {"input_size": (1, 28, 28), "mean": 0.3, "std": 0.3, "progress": False}
SEARCH = {"ratio": "auto", "control": "pink", "eval_holdout": 0, "min_fidelity": 60}


@pytest.mark.parametrize("limit", [0, *RATIOS])
def test_with_known_outcomes_only_the_ratios_of_a_bisection_are_visited(limit):
    ratios, expected = [0, *RATIOS], []
    good, bad = 0, len(ratios)
    while bad - good > 1:
        middle = (good + bad) // 2
        expected.append(ratios[middle])
        good, bad = (middle, bad) if ratios[middle] <= limit else (good, middle)
    assert list(chances_of_visit(RATIOS, lambda ratio: float(ratio <= limit))) == expected


class Job(Silent):
    """Its safe points are collectives, and it may fail at one of them."""

    def __init__(self, fails_at=None):
        self.points, self.fails_at = 0, fails_at

    def safe_point(self, *, force=False):
        self.points += 1
        assert set(all_gather_objects(self.points, Group.of())) == {self.points}
        if self.points == self.fails_at:
            raise UserError("the disk is full")


def work(steps, progress):
    if steps == "fail":
        raise UserError("out of memory")
    for _ in itertools.count() if steps == "endless" else range(steps):
        progress.safe_point()
    return steps


def uneven_work():
    with mock.patch.object(lone_work, "_SECONDS_BETWEEN_MEETINGS", 0):
        assert side_by_side(work, [2, 7], Job(), Group.of()) == [2, 7]
        with pytest.raises(UserError, match="out of memory"):
            side_by_side(work, ["endless", "fail"], Job(), Group.of())
        with pytest.raises(UserError, match="the disk is full"):
            side_by_side(work, [1, "endless"], Job(fails_at=4), Group.of())
    assert all_gather_objects("in step", Group.of()) == ["in step"] * 3


def test_ranks_with_uneven_work_or_none_save_and_fail_together(ranks):
    ranks.run(uneven_work)


def searched(sync):
    """The summary's rows, and the ratios that this rank has tried."""
    with (
        no_exports(),
        mock.patch.object(RatioSearch, "_try", autospec=True, side_effect=RatioSearch._try) as spy,
    ):
        result = deepinv.prune(tiny.teacher().double(), **FED, **SEARCH, steps=4, sync=sync)
    return result.summary["ratio_search"], [call.args[1] for call in spy.call_args_list]


def search_on_all_ranks(expected):
    rows, tried = searched(sync=True)
    assert rows == [pytest.approx(row, abs=1e-6) for row in expected]
    by_rank = all_gather_objects(tried, Group.of())
    ratios = list(itertools.chain(*by_rank))
    assert len(set(ratios)) == len(ratios)
    assert max(map(len, by_rank)) < len(rows) - 1


def test_three_ranks_report_the_tries_of_one_after_fewer_rounds(ranks):
    rows, _ = searched(sync=False)
    ranks.run(search_on_all_ranks, rows)


@pytest.mark.parametrize(
    ("job", "length"),
    [(deepinv.prune, {"steps": 4}), (deepinv.quantize, {"recovery": {"steps": 4}})],
)
def test_every_try_has_a_latency_and_no_model_is_exported_twice(job, length):
    with (
        mock.patch.object(export.program, "export_program", return_value=b""),
        mock.patch.object(graphs, "export_graph", side_effect=graphs.export_graph) as spy,
    ):
        summary = job(tiny.teacher(), **FED, **SEARCH, **length).summary
    assert summary["ratio"] > 0
    assert spy.call_count == len(summary["ratio_search"])
    assert all(row["onnx_latency_ms"] > 0 for row in summary["ratio_search"])
