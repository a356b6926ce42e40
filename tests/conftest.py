import pytest
import torch

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    group = Ranks(tmp_path_factory)
    yield group
    group.stop()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)
