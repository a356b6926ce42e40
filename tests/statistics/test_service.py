"""A monitor in a server: its file, its copies, and requests on threads and in async tasks."""

import asyncio
import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from deepinv import DriftMonitor, record_statistics
from tests.ranks import mine
from tests.reference import close, network, randn
from tests.threads import ThreadedParallel

REFERENCE, STREAM = randn(80, 2, 3, 3), randn(80, 2, 3, 3, seed=1)


@pytest.fixture
def model():
    return network().eval()


@pytest.fixture
def monitor(model):
    return DriftMonitor(model, REFERENCE, window=8)


def figures(reports):
    return [report._replace(time=0) for report in reports]


def test_a_loaded_monitor_reports_as_the_saved_one(model, tmp_path):
    views = {"0": -1, "3": lambda x: x.flatten(2).mT}
    monitor = DriftMonitor(model, REFERENCE, 8, 0.05, layers=["0", "3"], at="output", view=views)
    monitor.save(tmp_path / "monitor.safetensors")
    with pytest.raises(ValueError, match="'3' was recorded through a function"):
        DriftMonitor.load(tmp_path, network())
    loaded = DriftMonitor.load(tmp_path, network(), view={"3": views["3"]})
    stream = torch.cat((STREAM, 3 * STREAM))
    assert figures(loaded.update(stream)) == figures(monitor.update(stream))
    assert (loaded.window, loaded.false_alarms) == (8, 0.05)


def test_the_file_holds_nothing_of_a_single_sample(monitor, tmp_path):
    monitor.save(tmp_path / "before")
    monitor.update(STREAM[:3], ids=["a", "b", "c"])
    monitor.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    shapes = {name: tuple(x.shape) for name, x in load_file(tmp_path / "after").items()}
    assert shapes == {"1.centre": (8,), "1.spread": (8,), "4.centre": (10,), "4.spread": (10,)}


def test_a_file_for_another_model_or_of_another_kind(model, tmp_path):
    path = tmp_path / "monitor.safetensors"
    DriftMonitor(model, REFERENCE, 8, preprocessing={"mean": 0.5}).save(path)
    with pytest.raises(ValueError, match=r"other weights.*'0.weight'.*any_model=True"):
        DriftMonitor.load(path, network(seed=1))
    with pytest.raises(ValueError, match=r"mean was 0.5, and is now 0\b"):
        DriftMonitor.load(path, model, preprocessing={"mean": 0})
    assert DriftMonitor.load(path, network(seed=1), any_model=True).update(STREAM)[0].drifted
    record_statistics(model, REFERENCE).save(path)
    with pytest.raises(ValueError, match="holds no drift monitor"):
        DriftMonitor.load(path, model)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda monitor: pickle.loads(pickle.dumps(monitor))]
)
def test_a_copy_goes_on_by_itself(monitor, duplicate):
    monitor.update(STREAM[:3])
    twin = duplicate(monitor)
    reports = twin.update(STREAM[3:20])
    assert len(reports) == 2
    assert figures(monitor.update(STREAM[3:20])) == figures(reports)


def test_a_state_keeps_the_ids_of_the_unfinished_window(model, monitor):
    monitor.update(STREAM[:3], ids=["a", "b", "c"])
    resumed = DriftMonitor(model, REFERENCE, window=8)
    resumed.load_state_dict(monitor.state_dict())
    assert set(resumed.update(STREAM[3:8])[0].ids) == {"a", "b", "c", 3, 4, 5, 6, 7}


async def on_the_loop(model, x):
    await asyncio.sleep(0)
    model(x)
    await asyncio.sleep(0)


async def on_a_thread(model, x):
    await asyncio.to_thread(model, x)


async def on_replicas(model, x):
    await asyncio.to_thread(ThreadedParallel(model, 2), x)


def check_each_request_counts_once(model, reports):
    """Each window has the score of the samples that it names."""
    assert sorted(number for report in reports for number in report.ids) == list(range(80))
    plain = DriftMonitor(model, REFERENCE, window=8)
    for report in reports:
        (expected,) = plain.update(STREAM[report.ids], ids=report.ids)
        close(report.score, expected.score)
        assert report.ids == expected.ids


@pytest.mark.parametrize("run", [on_the_loop, on_a_thread, on_replicas])
def test_requests_in_flight(model, monitor, run):
    async def serve(ids):
        with monitor.watch(ids=ids) as reports:
            await run(model, STREAM[ids])
        return reports

    async def serve_all():
        unwatched = [run(model, 9 * STREAM[:2]) for _ in range(4)]
        answers = await asyncio.gather(*map(serve, torch.arange(80).split(4)), *unwatched)
        return [report for reports in answers[:20] for report in reports]

    check_each_request_counts_once(model, asyncio.run(serve_all()))


def test_requests_on_threads(model, monitor):
    def serve(ids):
        with monitor.watch(ids=ids) as reports, torch.inference_mode():
            time.sleep(0.001)
            model(STREAM[ids])
        return reports

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(serve, torch.arange(80).split(2)))
    check_each_request_counts_once(model, [report for reports in answers for report in reports])


def test_a_thread_that_cannot_be_followed_is_an_error_and_an_idle_block_is_not(model, monitor):
    with monitor.watch(ids=["cached"]) as reports:
        pass
    assert not reports
    refusal = pytest.raises(RuntimeError, match="to_thread")
    with ThreadPoolExecutor(1) as pool, refusal, monitor.watch():
        pool.submit(model, STREAM).result()


def test_a_report_names_its_time_and_its_most_unusual_samples(monitor):
    x = STREAM[:8].clone()
    x[5], x[2] = 20 * x[5], 6 * x[2]
    monitor.update(x[:7], ids=list("abcdefg"))
    before = time.time()
    (report,) = monitor.update(x[7:], ids=["h"])
    assert before <= report.time <= time.time()
    assert report.ids[:2] == ["f", "c"]
    with pytest.raises(ValueError, match="8 samples, but 2 ids"):
        monitor.update(x, ids=[1, 2])
    with pytest.raises(ValueError, match="a list"):
        monitor.update(x[:3], ids="abc")


def test_a_share_of_the_requests(model):
    monitor, measured = DriftMonitor(model, REFERENCE, window=1), []
    for number in range(600):
        with monitor.watch(ids=[number], share=0.1) as reports:
            model(STREAM[:1])
        measured += [report.ids[0] for report in reports]
    assert abs(len(measured) - 60) < 3 * (600 * 0.1 * 0.9) ** 0.5
    assert len({number % 10 for number in measured}) == 10  # ten cameras that take turns


@pytest.mark.parametrize("batch", [list(STREAM[:64]), STREAM.split(1), list(STREAM[:2].split(1))])
def test_a_list_of_samples_is_refused(monitor, batch):
    with pytest.raises(ValueError, match=r"torch\.stack"):
        monitor.update(batch)
    assert len(monitor.update([STREAM[:8], torch.arange(8)])) == 1


def check_ranks():
    model = network().eval()
    monitor = copy.deepcopy(DriftMonitor(model, mine(REFERENCE, (50, 0, 30)), window=8))
    ids = mine(torch.arange(16), (0, 9, 7))
    reports = monitor.update(STREAM[ids], ids=ids + 100)
    alone = DriftMonitor(model, REFERENCE, window=8, sync=False)
    expected = alone.update(STREAM[:16], ids=range(100, 116))
    assert [report.ids for report in reports] == [report.ids for report in expected]
    times = [None] * 3
    torch.distributed.all_gather_object(times, reports[0].time)
    assert len(set(times)) == 1


def test_ranks_agree_on_the_ids_and_the_time(ranks):
    ranks.run(check_ranks)
