"""Sharded draws, augmentation and the replay pool."""

import random
from functools import partial

import pytest
import torch

from deepinv.distributed.group import Group
from deepinv.execution.rng import RngKey
from deepinv.images.views import jitter
from deepinv.synthesis.generator import Generator
from tests.reference import randn


@pytest.mark.parametrize("seed", range(15))
def test_shards_make_up_the_draws_of_one_process(seed):
    choose = random.Random(seed).randint
    total, size = choose(0, 20), choose(1, 9)
    rng, images = (
        RngKey(seed).at("step", 3),
        randn(total, choose(1, 3), choose(1, 9), choose(1, 9)),
    )
    for draw in (
        lambda shard: rng.normal(shard, images.shape[1:]),
        lambda shard: rng.integers(shard, 1000),
        rng.uniform,
        lambda shard: jitter(images[shard], rng, shard, shift=0.3, flip=True),
    ):
        parts = [draw(Group(rank, size).shard(total)) for rank in range(size)]
        assert torch.cat(parts).equal(draw(slice(0, total)))


def test_streams_and_samples_differ():
    streams = [
        RngKey(0),
        RngKey(1),
        RngKey(-1),
        RngKey(0).at(0),
        RngKey(0).at(0, 0),
        RngKey(0).at("a"),
    ]
    values = torch.cat([rng.normal(slice(0, 3), [2]) for rng in streams])
    assert len(values.unique()) == values.numel()


def test_jitter_shifts_and_mirrors():
    images = torch.arange(5.0).expand(200, 1, 1, 5)
    moved = jitter(images, RngKey(0), slice(0, 200), shift=0.2, flip=True)
    rows = [(0, 0, 1, 2, 3), (0, 1, 2, 3, 4), (1, 2, 3, 4, 4)]
    assert {tuple(row) for row in moved.flatten(1).tolist()} == {*rows, *(r[::-1] for r in rows)}


@pytest.mark.parametrize("shape", [(), (5,), (3, 40, 40), (2, 100, 100)])
def test_draws_on_a_device_and_uniform_ones_do_not_depend_on_the_shard(shape):
    rng, cpu, state = RngKey(3), torch.device("cpu"), torch.get_rng_state()
    for draw in (partial(rng.normal_on, cpu), rng.uniform):
        whole = draw(slice(0, 11), shape)
        assert len(whole.flatten(0).unique()) > 0.99 * whole.numel()
        for shard in (slice(0, 0), slice(2, 9), slice(10, 11)):
            assert torch.equal(draw(shard, shape), whole[shard])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("size", [(1, 28, 28), (3, 32, 32), (3, 45, 70), (2, 5, 3)])
def test_the_generator_makes_any_size(size):
    generator = Generator(size, batch_size=4, hidden=4)
    generator.latents.data.normal_()
    images = generator(slice(1, 4))
    assert images.shape == (3, *size)
    assert 0 <= images.min() < images.max() <= 1


def test_few_normals_are_standard_and_the_same_for_any_shard():
    values = RngKey(0).few_normals(slice(0, 20_000), [2])
    assert torch.equal(RngKey(0).few_normals(slice(7, 9), [2]), values[7:9])
    levels = torch.linspace(0.05, 0.95, 19, dtype=torch.float64)
    assert (values.quantile(levels) - torch.special.ndtri(levels)).abs().max() < 0.03
