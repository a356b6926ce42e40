"""The layers that only a detector's rare scores need are kept whole."""

import pytest
import torch
from torch import nn

from deepinv.compression.pruning.layers import trace
from deepinv.compression.pruning.pruner import Pruner
from deepinv.compression.pruning.rare_outputs import layers_of_rare_outputs
from deepinv.evaluation.cost import count_macs
from tests import kinds
from tests.commands import cpu_context
from tests.compression.pruning.cutting import pruned
from tests.reference import close, randn

IMAGES = randn(16, 3, 8, 12)
BACKGROUND = torch.tensor([12.0] + [6.0] * 9).view(10, 1, 1)
ENDINGS = {
    "logits": lambda boxes, logits: (boxes, logits),
    "one tensor": lambda boxes, logits: torch.cat((boxes, logits.sigmoid()), 1),
    "rows": lambda boxes, logits: torch.cat((100 * boxes.sigmoid(), logits), 1).flatten(2).mT,
    "softmax": lambda boxes, logits: torch.cat((boxes, (8 * logits).softmax(1)), 1),
    "background class": lambda boxes, logits: {"boxes": boxes, "classes": logits + BACKGROUND},
}


def branch(outputs):
    return nn.Sequential(nn.Conv2d(12, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, outputs, 1))


class Detector(nn.Module):
    """Its class branch has almost no effect, so that a cut there looks free."""

    def __init__(self, ending, class_bias=-6.0):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), branch(12), nn.ReLU())
        self.classes, self.boxes, self.ending = branch(10), branch(4), ending
        self.classes[2].bias.data.fill_(class_bias)

    def forward(self, x):
        features = self.trunk(x)
        logits = self.classes(features)
        return self.ending(self.boxes(features), logits)


def wrapped(network):
    return kinds.wrapped(network).double()


def rare_layers(network):
    model = wrapped(network)
    return sorted(layers_of_rare_outputs(model, trace(model, model.network, IMAGES), IMAGES))


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_class_branch_is_found_in_any_form_of_output(ending):
    assert rare_layers(Detector(ENDINGS[ending])) == ["classes.0", "classes.2"]


def test_a_branch_of_ordinary_values_and_a_lone_map_of_scores_are_not_rare():
    assert rare_layers(Detector(ENDINGS["logits"], class_bias=0.0)) == []
    assert rare_layers(Detector(lambda _, logits: logits.sigmoid())) == []


def test_the_class_branch_keeps_its_shapes_and_weights():
    teacher = wrapped(Detector(ENDINGS["one tensor"]))
    student, plan = pruned(teacher, 0.3, IMAGES)
    close(student.network.classes.state_dict(), teacher.network.classes.state_dict(), 0)
    assert count_macs(student, IMAGES) <= 0.7 * count_macs(teacher, IMAGES)
    fixed = Pruner(teacher, 0.3, IMAGES[:2], cpu_context().world).fixed_layers(plan)
    assert {"classes.0", "classes.2"} <= set(fixed)


def test_it_is_cut_where_the_ratio_cannot_be_reached_without_it():
    teacher = wrapped(Detector(ENDINGS["one tensor"]))
    student, _ = pruned(teacher, 0.8, IMAGES)
    assert count_macs(student, IMAGES) <= 0.2 * count_macs(teacher, IMAGES)
