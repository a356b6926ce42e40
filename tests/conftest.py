import os
import re
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image

from deepinv.images.idx import read_idx
from deepinv.models import fashion
from tests.commands import ROOT, save, train, write_idx
from tests.exporter import reuse_the_table
from tests.ranks import Ranks
from tests.wandb_server import WandbServer

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # for tests that import ONNX Runtime themselves


def pytest_configure():
    reuse_the_table()


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip whole jobs, ranks and slow tests")


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        is_job = item.path.is_relative_to(ROOT / "tests" / "e2e")
        return is_job or "ranks" in item.fixturenames or item.get_closest_marker("slow")

    if config.getoption("--fast"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    group = Ranks(tmp_path_factory)
    yield group
    group.stop()


@pytest.fixture(scope="session")
def pretend(tmp_path_factory):
    from tests.pretend_gpu.workers import Workers  # slow to import

    workers = Workers(tmp_path_factory)
    yield workers
    workers.stop()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def idx_folder(tmp_path):
    """Forty bundled images as the test split, and forty others for training."""
    folder = tmp_path / "idx"
    folder.mkdir()
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    for split, part in (("t10k", slice(40)), ("train", slice(40, 80))):
        write_idx(folder / f"{split}-images-idx3-ubyte.gz", images[part, 0])
        write_idx(folder / f"{split}-labels-idx1-ubyte.gz", labels[part])
    return folder


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    """Seven images of noise, in the size and the classes of ``tests.kinds``."""
    folder = tmp_path_factory.mktemp("images")
    for index in range(7):
        pixels = np.random.default_rng(index).integers(256, size=(8, 12, 3), dtype=np.uint8)
        save(folder / str(index % 4) / f"{index}.png", Image.fromarray(pixels))
    return folder


@pytest.fixture
def refused(tmp_path, capsys):
    def check(message, *overrides, **options):
        with pytest.raises(SystemExit) as exit:
            train(tmp_path / "run", *overrides, **options)
        assert exit.value.code == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert re.search(message, line), line
        assert not (tmp_path / "run").exists()

    return check


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A stand-in for wandb's, at which the user is logged in."""
    import wandb

    def stop_wandb():
        with suppress(ConnectionError, SystemExit):
            wandb.teardown()

    stop_wandb()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with WandbServer() as server:
        for name, value in server.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield server
        stop_wandb()
        server.shutdown()
    assert server.strays == []
