"""``task.follow``: an inspection that stays up, and what it serves on loopback."""

import signal
import socket
import time
from http.client import HTTPConnection
from unittest import mock

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import deepinv
from deepinv.images import inbox
from deepinv.jobs import following
from deepinv.reporting.prometheus import MetricsServer
from tests import kinds, resuming
from tests.commands import metrics, summary, train
from tests.inspecting import JOB, check_moments, encoded, lines, normalised, pictures, write
from tests.reference import close

SAME, DARK = pictures(14, seed=1), pictures(10, seed=2, top=100)


def new_monitor():
    return deepinv.DriftMonitor(kinds.build().double(), [normalised(pictures(60, 0))], window=4)


@pytest.fixture
def job(tmp_path):
    new_monitor().save(tmp_path / "monitor.safetensors")
    (tmp_path / "inbox").mkdir()
    places = [f"task.data={tmp_path}/inbox", f"task.reference={tmp_path}/monitor.safetensors"]
    return [*JOB, "task.follow=true", "task.metrics_port=0", *places]


def scrape(server):
    host, port = server._server.server_address
    assert host == "127.0.0.1"
    connection = HTTPConnection(host, port, timeout=20)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def follow(run, job, script):
    """Run the job with short pauses. Whenever it is idle, the generator ``script`` goes on.

    That gets a generator function which waits until ``/metrics`` shows the given values.
    """
    take, start, servers = inbox.Inbox.take, MetricsServer.__init__, []

    def starting(server, *address):
        start(server, *address)
        servers.append(server)

    def until(**values):
        deadline = time.monotonic() + 60
        while any(scrape(*servers).get(f"deepinv_{k}") != v for k, v in values.items()):
            assert time.monotonic() < deadline, scrape(*servers)
            yield
        return scrape(*servers)

    steps = script(until)

    def taking(self, count, *, wait):
        if wait:
            next(steps, None)
        return take(self, count, wait=wait)

    with (
        mock.patch.object(inbox.Inbox, "take", taking),
        mock.patch.object(MetricsServer, "__init__", starting),
        mock.patch.multiple(inbox, _SETTLING=0.02, _PATIENCE=0.1, _SHORTEST_PAUSE=0.02),
        mock.patch.multiple(following, _MIN_SECONDS_BETWEEN_SAVES=0, _WORK_PER_SAVE=0),
    ):
        train(run, *job)


def test_each_file_counts_once_through_a_kill_and_a_stop(job, tmp_path, capsys, server):
    run, folder, scraped = tmp_path / "run", tmp_path / "inbox", {}

    def until_killed(until):
        yield from until(images_total=0)
        write(folder, SAME[:6], "a")
        (folder / "slow.png").write_bytes(encoded(SAME[6])[:150])
        (folder / "broken.png").write_text("not found")
        yield from until(images_total=6, unreadable_files=2)
        with mock.patch.object(following.Follower, "_save_if_due", side_effect=resuming.Killed):
            write(folder / "later", SAME[7:])
            yield

    def until_stopped(until):
        yield from until(images_total=13)
        (folder / "slow.png").write_bytes(encoded(SAME[6]))
        (folder / "a000.png").touch()
        (folder / "a001.png").unlink()
        yield from until(images_total=14, unreadable_files=1, drift_alarms_total=0)
        write(folder / "night", DARK)
        scraped.update((yield from until(images_total=24)))
        scraped["files"] = resuming.files(folder)
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(resuming.Killed):
        follow(run, [*job, "wandb.mode=auto"], until_killed)
    with pytest.raises(SystemExit, match="143"):
        follow(run, [*job, "wandb.mode=auto"], until_stopped)

    in_order = np.concatenate([SAME[:6], SAME[7:], SAME[6:7], DARK])
    check_moments(run, in_order)
    reports = new_monitor().update(normalised(in_order))
    alarms = lines(run / "alarms.jsonl")
    close([alarm["score"] for alarm in alarms], [x.score for x in reports if x.drifted])
    assert sorted(alarms[0]["most_unusual"][:2]) == ["night/000.png", "night/001.png"]
    assert abs(alarms[-1]["time"] - time.time()) < 600 and "alarm at" in capsys.readouterr().out
    assert (scraped["deepinv_drift_alarms_total"], scraped["deepinv_drifted"]) == (3, 1)
    close(scraped["deepinv_drift_score"], reports[-1].score)
    assert [line["file"] for line in lines(run / "unreadable.jsonl")] == ["broken.png"]
    assert resuming.files(folder) == scraped["files"] and len(scraped["files"]) == 24
    assert deepinv.DriftMonitor.load(run, kinds.build()).threshold == reports[0].threshold
    (sent,) = server.runs.values()
    assert sent.rows[-1]["data/images"] == metrics(run)[-1]["data/images"] == 24
    close(sent.rows[-1]["drift/threshold"], reports[-1].threshold)


def check_exits_on_drift(run, job, folder):
    def script(until):
        yield from until(images_total=14, unreadable_files=1)
        write(folder, DARK, "night")

    with pytest.raises(SystemExit, match="3"):
        follow(run, [*job, "task.exit_on_drift=true"], script)


def test_ranks_share_the_files_and_exit_on_drift(job, ranks, tmp_path):
    run, folder = tmp_path / "run", write(tmp_path / "inbox", SAME)
    (folder / "empty.png").touch()
    ranks.run(check_exits_on_drift, run, job, folder)
    found = summary(run)
    assert (found["verdict"], found["drift"]["alarms"], found["unreadable"]) == ("drifted", 3, 1)
    check_moments(run, np.concatenate([SAME, DARK]))


def test_a_port_that_is_taken_is_refused(job, refused):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"task.metrics_port={taken.getsockname()[1]}"
        refused(f"cannot listen on task.metrics_host=127.0.0.1 at {port}", *job, port)


def test_a_dry_run(job, tmp_path, capsys):
    train(tmp_path / "run", *job, "dry_run=true")
    assert "Estimated time: until it is stopped" in capsys.readouterr().out
