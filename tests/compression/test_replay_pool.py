"""The replay pool, on ranks and in a checkpoint."""

import pytest
import torch

from deepinv.compression.replay_pool import ImageRing
from deepinv.distributed.group import Group
from deepinv.execution.rng import RngKey
from deepinv.runs import checkpoint_files as checkpoint
from tests.reference import close


@pytest.mark.parametrize("seed", range(8))
def test_the_pool_comes_back_from_blocks_that_were_written_at_any_time(seed, tmp_path):
    generator, cpu = torch.Generator().manual_seed(seed), torch.device("cpu")
    pool, saved = ImageRing(3 + seed, cpu, Group(), 1), checkpoint.CheckpointFiles(tmp_path)
    for _ in range(9):
        pool.add(torch.rand(int(torch.randint(1, 7, (), generator=generator)), 2))
        if torch.rand((), generator=generator) < 0.6:
            saved.write(*checkpoint.encode(pool.state_dict()))
            again, saved = (
                ImageRing(3 + seed, cpu, Group(), 1),
                checkpoint.CheckpointFiles(tmp_path),
            )
            again.load_state_dict(checkpoint.decode(*saved.read(), saved.read_block))
            close(*(one.sample(RngKey(0), slice(0, 99)) for one in (again, pool)), 0)
            assert len(list(tmp_path.glob("*.safetensors"))) == 1 + len(
                pool.state_dict()["batches"]
            )
            pool = again


def test_the_pool_keeps_the_latest_images():
    pool, added = ImageRing(5, torch.device("cpu"), Group(), 1), 0
    for count in (2, 2, 3, 9, 1):
        pool.add(torch.arange(added, added + count))
        added += count
        assert set(pool.sample(RngKey(0), slice(0, 200)).tolist()) == set(range(added)[-5:])


def check_sharded_pool(capacity, batch_size):
    ranks, cpu = Group.of(), torch.device("cpu")
    sharded, whole = (ImageRing(capacity, cpu, group, batch_size) for group in (ranks, Group()))
    shard = ranks.shard(batch_size)
    for step, count in enumerate((1, 4, 2, 30, 3)):
        pixels = torch.randint(256, (count, 2, 3), generator=torch.Generator().manual_seed(step))
        for pool in (sharded, whole):
            pool.add(pixels.byte())
        assert torch.equal(sharded.sample(RngKey(step), shard), whole.sample(RngKey(step), shard))
    assert len(sharded._images) == -(-capacity // ranks.size)


@pytest.mark.parametrize(("capacity", "batch_size"), [(1, 5), (7, 2), (20, 16)])
def test_a_sharded_pool_gives_the_samples_of_a_whole_one(ranks, capacity, batch_size):
    ranks.run(check_sharded_pool, capacity, batch_size)


def test_the_pool_is_the_same_however_many_images_come_at_once():
    pixels = torch.arange(13, dtype=torch.uint8).view(-1, 1, 1, 1)
    samples = []
    for at_once in (1, 4, 13):
        ring = ImageRing(5, torch.device("cpu"), Group(), 8)
        for block in pixels.split(at_once):
            ring.add(block)
        samples.append(ring.sample(RngKey(0), slice(0, 8)).flatten().tolist())
    assert samples[0] == samples[1] == samples[2]
