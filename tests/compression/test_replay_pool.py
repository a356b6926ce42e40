"""The replay pool in a checkpoint."""

import pytest
import torch

from deepinv.compression.replay_pool import ReplayPool
from deepinv.execution.rng import RngKey
from deepinv.runs import checkpoint_files as checkpoint
from tests.reference import close


@pytest.mark.parametrize("seed", range(8))
def test_the_pool_comes_back_from_blocks_that_were_written_at_any_time(seed, tmp_path):
    generator, cpu = torch.Generator().manual_seed(seed), torch.device("cpu")
    pool, saved = ReplayPool(3 + seed, cpu), checkpoint.CheckpointFiles(tmp_path)
    for _ in range(9):
        pool.add(torch.rand(int(torch.randint(1, 7, (), generator=generator)), 2))
        if torch.rand((), generator=generator) < 0.6:
            saved.write(*checkpoint.encode(pool.state_dict()))
            again, saved = ReplayPool(3 + seed, cpu), checkpoint.CheckpointFiles(tmp_path)
            again.load_state_dict(checkpoint.decode(*saved.read(), saved.read_block))
            close(*(one.sample(RngKey(0), slice(0, 99)) for one in (again, pool)), 0)
            assert len(list(tmp_path.glob("*.safetensors"))) == 1 + len(
                pool.state_dict()["batches"]
            )
            pool = again
