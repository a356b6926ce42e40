"""Each class's diversity, however its images are spread over ranks and starts."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.distributed.group import Group
from deepinv.evaluation.class_metrics import ClassMetrics
from deepinv.models.image_model import ImageModel
from tests.ranks import mine

IMAGES = torch.rand(9, 1, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 0, 2, 1, 0, 0, 1, 1])


def new_metrics():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
    return ClassMetrics(ImageModel(network, (1, 2, 2), [0.0], [1.0], "abc").double())


def in_one_go():
    metrics = new_metrics()
    metrics.add(IMAGES, LABELS)
    return metrics.compute(Group())


def test_diversity_is_the_mean_cosine_distance_of_the_pairs():
    vectors = F.normalize(IMAGES.flatten(1))
    expected = {k: float(F.pdist(vectors[k == LABELS]).square().mean() / 2) for k in (0, 1)}
    assert in_one_go()[1] == pytest.approx(expected, abs=1e-9)


def check_on_ranks():
    group, before, after = Group.of(), new_metrics(), new_metrics()
    before.add(mine(IMAGES[:5], [3, 2, 0]), mine(LABELS[:5], [3, 2, 0]))
    state = before.merged_state(group)
    assert [(label, members) for label, members, _ in state["sums"]] == [(0, 2), (1, 2), (2, 1)]
    after.take_over([state] if group.rank == 0 else [])
    after.add(mine(IMAGES[5:], [1, 1, 2]), mine(LABELS[5:], [1, 1, 2]))
    assert after.compute(group) == in_one_go()


def test_ranks_save_one_sum_for_each_class_and_resume_bit_for_bit(ranks):
    ranks.run(check_on_ranks)
