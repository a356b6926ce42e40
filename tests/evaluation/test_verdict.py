"""The rules of the verdict, and the comparison that it rests on."""

import time

import numpy as np
import pytest
import torch
from torch import nn

import deepinv
from deepinv.distributed.group import Group
from deepinv.evaluation.cost import latencies
from deepinv.evaluation.fidelity import Agreement, Comparison
from deepinv.evaluation.intervals import Interval, accuracy_loss
from deepinv.evaluation.margins import Margins
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.images.idx import LabelledImages
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.regression import Regression
from deepinv.reporting.changes import changes
from tests import kinds
from tests.commands import cpu_context, drawn_set
from tests.reference import close


def seen(fidelity, spread=1, error=0.1, images=100, accuracy=(None, None), side=0.0, responds=True):
    own = Interval(fidelity, fidelity - spread, fidelity + spread)
    errors = Interval(error, error, error), Interval(side, side, side)
    return Agreement(own, *errors, images, responds, *accuracy)


def labelled(fidelity, lost, gained, images=1000, **more):
    """The original is right on 80% of the images."""
    accuracy = 80 - 100 * (lost - gained) / images, 80
    real = seen(fidelity, accuracy=accuracy, images=images, **more)
    real = real._replace(accuracy_loss=accuracy_loss(lost, gained, images))
    return Evidence(seen(fidelity, error=real.error.value), real, trusts_labels=True)


@pytest.mark.parametrize(
    ("evidence", "least", "answer", "reason"),
    [
        (Evidence(seen(95)), None, "pass", "held-out"),
        (Evidence(seen(85)), None, "fail", "85.0 (84.0 to 86.0)"),
        (Evidence(seen(85)), 80, "pass", "the threshold is 80"),
        (Evidence(seen(93, 2)), None, "unverified", "inside that interval"),
        (Evidence(seen(100, error=0.9)), None, "fail", "output channels"),
        (Evidence(seen(100, responds=False)), None, "unverified", "next to nothing"),
        (Evidence(seen(100, images=2)), None, "unverified", "at least 8"),
        (Evidence(), 0, "unverified", "eval_holdout=0"),
        (Evidence(seen(99), is_new_student=True), None, "unverified", "new student"),
        (Evidence(seen(9, error=1), is_new_student=True), None, "fail", "output channels"),
        (Evidence(seen(50), seen(95)), None, "pass", "real images"),
        (Evidence(seen(99), seen(70)), None, "fail", "real images"),
        (Evidence(seen(99), seen(100, images=3)), None, "pass", "held-out"),
        (Evidence(seen(99), seen(90, 5)), None, "unverified", "real images"),
        (Evidence(real=seen(100, images=3)), None, "unverified", "at least 30"),
        (Evidence(real=seen(70, accuracy=(10, 10))), None, "fail", "fidelity"),
        (labelled(80, 50, 45), None, "pass", "lost 0.5 (-1.1 to 2.1) points"),
        (labelled(95, 60, 0), None, "fail", "accuracy"),
        (labelled(80, 70, 45), None, "unverified", "inside that interval"),
        (labelled(80, 80, 45), None, "fail", "fidelity"),
        (labelled(95, 30, 5), None, "pass", "fidelity"),
        (labelled(99, 0, 0, side=1), None, "fail", "output channels"),
        (labelled(92, 0, 0), 95, "fail", "the threshold is 95"),
        (labelled(60, 4, 4, images=30, error=0.9), None, "unverified", "30 real images"),
        (labelled(60, 0, 0, images=9000, error=0.9), None, "unverified", "output channels"),
        (labelled(96.7, 1, 0, images=30), None, "unverified", "inside that interval"),
        (Evidence(seen(50), seen(50), (33, 34)), None, "pass", "eval_metric"),
        (Evidence(seen(99), seen(99), (-2, -1)), None, "fail", "eval_metric"),
    ],
)
def test_the_best_evidence_that_can_tell_decides(evidence, least, answer, reason):
    verdict = decide(evidence, Classification(), tolerance=3, min_fidelity=least)
    assert verdict.answer == answer
    assert reason in verdict.reason


@pytest.mark.parametrize(("as_regression", "answer"), [(95, "pass"), (50, "unverified")])
def test_an_unclear_output_must_pass_as_both_kinds(as_regression, answer):
    kind = Classification()
    kind.also = Regression()
    held_out = seen(99)._replace(also_fidelity=seen(as_regression).fidelity)
    verdict = decide(Evidence(held_out), kind, tolerance=3)
    assert verdict.answer == answer
    assert ("may be a regression" in verdict.reason) == (answer != "pass")
    looks_fine = seen(99)._replace(also_fidelity=seen(99).fidelity)
    assert decide(Evidence(looks_fine, real=held_out), kind, tolerance=3).answer == answer


def test_sparse_labels_are_judged_by_their_own_overlap():
    weights = torch.randn(2, 80, 48, generator=torch.Generator().manual_seed(0))

    def labels(x, noise=0.0):
        colours = nn.functional.avg_pool2d(x - 0.5, 8).flatten(1)
        return colours @ (weights[0] + noise * weights[1]).T - 3

    assert judged(labels, lambda x: labels(x, 0.002), output="multilabel")[2] == "pass"
    assert judged(labels, lambda x: labels(x, 0.3), output="multilabel")[2] != "pass"


@pytest.mark.parametrize(
    ("images", "lost", "gained"),
    [(30, 0.03, 0), (30, 0.2, 0.2), (100, 0.08, 0.02), (1000, 0.05, 0.01)],
)
def test_the_interval_of_a_loss_of_accuracy_covers_the_truth_nine_times_in_ten(
    images, lost, gained
):
    draws = np.random.default_rng(0).multinomial(images, [lost, gained, 1 - lost - gained], 2000)
    intervals = [accuracy_loss(int(a), int(b), images) for a, b, _ in draws]
    truth = 100 * (lost - gained)
    assert np.mean([high < truth for _, _, high in intervals]) < 0.075
    assert np.mean([low > truth for _, low, _ in intervals]) < 0.075
    # It is not much wider than the normal approximation, once there are enough images.
    deviation = 100 * (draws[:, 0] - draws[:, 1]).std() / images
    assert images < 100 or np.mean([high - low for _, low, high in intervals]) < 3.7 * deviation


def check_comparison(count, batch_size):
    context = cpu_context("fp64", Group.of())
    original, other = (kinds.wrapped(kinds.build()).double() for _ in range(2))
    held = drawn_set(original, count, context, "held-out").images
    assert torch.equal(held, drawn_set(original, count, cpu_context("fp64"), "held-out").images)
    y = original(held.double() / 255).detach()
    for model, shift in ((original, 0), (other, y.std(0) * torch.tensor([1, 0, -0.5, 0]))):
        model.network.body[-1].bias.data += shift - y.mean(0)
    x, y = (model(held.double() / 255).argmax(1) for model in (other, original))
    found = Comparison(original, LabelledImages(held, y), context, batch_size)(other)
    expected = 100 * float((x == y).double().mean())
    close(
        [found.fidelity.value, found.accuracy, found.reference_accuracy], [expected, expected, 100]
    )
    assert found.accuracy_loss == accuracy_loss(int((x != y).sum()), 0, count)
    assert 0 < found.fidelity.low < expected < found.fidelity.high <= 100
    assert all(one.before != one.after for one in found.worst[:2])
    alone = Comparison(original, LabelledImages(held, y), cpu_context("fp64"), 100)(other)
    close([*found.fidelity, *found.error], [*alone.fidelity, *alone.error])


@pytest.mark.parametrize(("count", "batch_size"), [(20, 64), (70, 9)])
def test_a_comparison_is_that_of_one_pass_on_any_ranks(ranks, count, batch_size):
    check_comparison(count, batch_size)
    ranks.run(check_comparison, count, batch_size)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def blurred(x):
    return nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def boxes(x, gain=1.0, bias=-4):
    """YOLOv8's layout: a box for each cell, with a score for each colour that is bright there."""
    cells = torch.cartesian_prod(*[torch.arange(2.0, 32, 4)] * 2).T.expand(len(x), -1, -1)
    colours = nn.functional.avg_pool2d(x, 4).flatten(2)
    return torch.cat(
        (cells + colours[:, :2], 5 + colours[:, 1:], gain * (3 * colours + bias).sigmoid()), 1
    )


def with_objectness(x, gain=1.0):
    y = boxes(x).mT
    return torch.cat((y[..., :4], gain * y[..., 4:5], y[..., 4:].softmax(2)), 2)


def mask(x, gain=1.0):
    return (gain * blurred(x).mean(1, keepdim=True) * 8 - 10).sigmoid()


def shades(x, gain=1.0):
    return (4 * blurred(x) * torch.tensor([gain, 1, 1]).view(3, 1, 1)).softmax(1)


def letters(x, gain=1.0):
    return (4 * x[:, :, 8, ::8].mT * torch.tensor([1.01, gain, 0.99])).softmax(2)


def judged(function, result, **settings):
    original, other = (
        kinds.wrapped(Function(one), input_size=(3, 32, 32), **settings)
        for one in (function, function)
    )
    other.network.function = result
    data = drawn_set(original, 32, cpu_context(), "held-out")
    margins = Margins.of(original, None, cpu_context()) if original.kind.has_choices else None
    found = Comparison(original, data, cpu_context(), 16, held_out=True, margins=margins)(other)
    return original.kind.name, found, decide(Evidence(found), original.kind, tolerance=3).answer


@pytest.mark.parametrize(
    ("function", "output", "kind"),
    [
        (boxes, "auto", "detection"),
        (boxes, "raw", "raw"),
        (lambda x, gain=1.0: boxes(x, gain).mT, "auto", "detection"),
        (with_objectness, "auto", "detection"),
        (lambda x, gain=1.0: x.lerp(blurred(x), gain), "auto", "image"),
        (lambda x, gain=1.0: 9 - gain * blurred(x)[:, :1], "auto", "raw"),  # a depth is no mask
        (mask, "auto", "segmentation"),
        (shades, "auto", "segmentation"),
        (letters, "sequence", "sequence"),
        (lambda x, gain=1.0: x.mean((2, 3)) + 9 * gain, "auto", "classification"),  # a regressor
    ],
)
def test_a_near_copy_passes_and_a_ruined_one_fails(function, output, kind):
    name, _, answer = judged(function, lambda x: function(x, 1.0001), output=output)
    assert (name, answer) == (kind, "pass")
    _, found, answer = judged(function, lambda x: function(x, 0.0), output=output)
    assert answer == "fail"
    rows = changes(found.worst, ["a", "b", "c"])
    assert len(rows) == 4 * (kind != "raw")
    assert kind in ("raw", "classification") or rows[0][1] != rows[0][2]


@pytest.mark.parametrize("output", ["embedding", "regression", "image"])
def test_outputs_that_are_not_numbers_have_no_fidelity(output):
    function = blurred if output == "image" else lambda x: x.mean((2, 3))
    _, found, answer = judged(function, lambda x: function(x) * torch.nan, output=output)
    assert (found.fidelity.value, answer) == (0, "fail")


@pytest.mark.parametrize("output", ["detection", "raw"])
def test_a_model_that_never_responds_is_unverified(output):
    def silent(x):
        return boxes(x, bias=-30)

    assert judged(silent, lambda x: boxes(x, 0.0), output=output)[2] == "unverified"


def test_a_classifier_that_is_very_sure_of_the_images_does_not_flatter_the_result():
    def sure(x, shift=0):
        margin = 8 * x.mean((1, 2, 3)) + shift
        return torch.stack((margin, -margin), 1)

    assert judged(sure, lambda x: sure(x, 0.1))[2] == "pass"
    assert judged(sure, lambda x: sure(x, 3))[2] != "pass"


def test_an_estimate_from_very_few_classes_is_less_sure():
    def doubt(classes):
        def logits(x, noise=0.0):
            return 9 * x[:, 0, 0, :classes] + noise * x[:, 1, 9, :classes]

        _, found, _ = judged(logits, lambda x: logits(x, 0.6), output="classification")
        return found.error.high / found.error.value

    assert doubt(2) > 1.3 * doubt(12)


@pytest.mark.parametrize(
    ("bias", "floor", "kept", "answer"),
    [(-6, 0, 0.82, "unverified"), (0, 1, 0.96, "pass")],
    ids=["rare scores", "other values"],
)
def test_a_pruned_detector_of_many_classes_gets_less_benefit_of_the_doubt(
    bias, floor, kept, answer
):
    def scores(x, gain=1.0):
        each = torch.linspace(0.1, 1, 40).view(-1, 1, 1)
        return gain * each * (3 * blurred(x)[:, :1] + bias).sigmoid() + floor

    original, result = (
        kinds.wrapped(Function(scores), input_size=(3, 32, 32), output="raw") for _ in range(2)
    )
    result.network.function = lambda x: scores(x, kept)
    data = drawn_set(original, 16, cpu_context(), "held-out")
    for retrained, expected in (False, "pass"), (True, answer):
        compare = Comparison(original, data, cpu_context(), 16, held_out=True, retrained=retrained)
        assert decide(Evidence(compare(result)), original.kind, tolerance=5).answer == expected


class Anchors(nn.Module):
    """A row for each cell, as YuNet has: its scores in one tensor, and its box in another."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 5, 8, 8)
        self.head.weight.data = (
            torch.randn(5, 3, 8, 8, generator=torch.Generator().manual_seed(0)) / 4
        )
        self.head.bias.data.fill_(-5)

    def forward(self, x):
        rows = self.head(x).flatten(2).mT
        return rows[..., :1].sigmoid(), rows[..., 1:]


def test_a_detector_with_raw_lists_of_anchors_passes_and_says_what_was_measured():
    model, fed = Anchors(), {"input_size": (3, 192, 192), "mean": 0.5, "std": 0.5}
    result = deepinv.compare(
        model, lambda x: model((127 * x).round() / 127), **fed, eval_holdout=8, progress=False
    )
    assert result.summary["verdict"] == "pass"
    assert "error of the raw outputs" in result.summary["verdict_reason"]
    assert "give a function as eval_metric" in result.summary["verdict_reason"]


def test_few_images_that_all_agree_leave_room_for_doubt():
    model = kinds.wrapped(kinds.build())
    found = Comparison(model, drawn_set(model, 10, cpu_context(), "own"), cpu_context(), 16)(model)
    close(list(found.fidelity), [100, 79.43, 100], 0.01)


def test_a_segmenter_with_its_channels_last_is_judged_as_its_twin():
    first = judged(shades, lambda x: shades(x, 0.9))
    last = judged(lambda x: shades(x).movedim(1, 3), lambda x: shades(x, 0.9).movedim(1, 3))
    assert first[0] == last[0] == "segmentation" and first[1].fidelity.value < 100
    close([*first[1].fidelity, *first[1].error], [*last[1].fidelity, *last[1].error], 0.1)


def test_the_loss_sees_scores_beside_boxes_in_pixels():
    model = kinds.wrapped(Function(boxes), input_size=(3, 32, 32))
    y = model(drawn_set(model, 8, cpu_context(), "own").images / 255)
    lost, moved = (
        torch.cat((y[:, :4] + move, gain * y[:, 4:]), 1) for move, gain in ((0, 0), (0.01, 1))
    )
    losses = [model.outputs.loss((x, {}), (y, {}), 1.0).mean() for x in (lost, moved)]
    assert losses[0] > 100 * losses[1] > 0


def test_latency_is_steady_when_most_runs_are_interrupted(monkeypatch):
    clock, turns = [0.0], iter(range(10**6))

    def model(seconds):
        def run(image):
            clock[0] += seconds + 0.007 * bool(next(turns) % 5)
            return image

        return run

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(time, "process_time", lambda: 2 * clock[0])  # as with two threads
    assert latencies([model(0.00135), model(0.00192)], torch.zeros(1)) == [1.35, 1.92]
    monkeypatch.setattr(time, "process_time", lambda: clock[0] / 3)  # every run has to wait
    assert latencies([model(0.09)], torch.zeros(1)) == [30]
