"""Which files a followed folder hands out, by a clock that the test moves."""

import os
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

from deepinv.errors import UserError
from deepinv.images import inbox, listing


@pytest.fixture
def after(tmp_path, monkeypatch):
    """The names that come within some seconds. Those in ``failing`` do not decode."""
    clock = SimpleNamespace(now=0.0, thread_time=lambda: 0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(inbox, "time", clock)
    monkeypatch.setattr(listing, "time", clock)
    folder = inbox.Inbox(tmp_path)

    def wait(seconds, failing=()):
        read, unreadable = [], {}
        for _ in range(round(seconds / 0.5)):
            clock.now += 0.5
            names = folder.take(100, wait=False)
            unreadable |= folder.settle(names, {name: "bad" for name in names if name in failing})
            read += [name for name in names if name not in failing]
        return read, list(unreadable)

    return wait


def test_a_file_waits_while_it_grows(after, tmp_path):
    for size in range(8):
        (tmp_path / "a.jpg").write_bytes(bytes(size))
        assert after(0.5) == ([], [])
    assert after(60) == (["a.jpg"], [])


def test_a_writer_may_pause_and_an_unreadable_file_may_be_mended(after, tmp_path):
    (tmp_path / "a.jpg").touch()
    assert after(8, failing=["a.jpg"]) == ([], [])
    assert after(60, failing=["a.jpg"]) == ([], ["a.jpg"])
    (tmp_path / "a.jpg").write_text("whole")
    assert after(2) == (["a.jpg"], [])


def test_only_visible_images_count_the_oldest_first(after, tmp_path):
    (tmp_path / "day/.cache").mkdir(parents=True)
    (tmp_path / "day/up").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    for age, name in enumerate(["a.png", "day/b.JPG", ".c.png", "d.png.part", "day/.cache/e.png"]):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    assert after(2) == (["day/b.JPG", "a.png"], [])
    (tmp_path / "d.png.part").rename(tmp_path / "d.png")
    assert after(2) == (["d.png"], [])


def test_a_folder_that_goes_and_comes_back(after, tmp_path):
    for names, new in ((["a.png"], ["day/a.png"]), (["a.png", "b.png"], ["day/b.png"])):
        (tmp_path / "day").mkdir()
        for name in names:
            (tmp_path / "day" / name).touch()
        assert after(2) == (new, [])
        shutil.rmtree(tmp_path / "day")
        assert after(1) == ([], [])
    tmp_path.rmdir()
    with pytest.raises(UserError, match=r"cannot read .*No such file"):
        after(1)


def test_a_still_folder_is_rarely_listed_yet_hides_no_file(after, tmp_path):
    after(5)
    times = tmp_path.stat()
    (tmp_path / "a.png").touch()
    os.utime(tmp_path, ns=(times.st_atime_ns, times.st_mtime_ns))  # as some mounts leave it
    with mock.patch.object(listing, "listdir", wraps=os.listdir) as lister:
        assert after(60) == (["a.png"], [])
    assert lister.call_count == 2
