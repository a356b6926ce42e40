"""What an inversion takes from its model."""

import pytest

from deepinv.synthesis.automatic import for_size, schedule_of, with_optimizer, with_steps
from tests.commands import composed


def test_statistics_shorten_an_inversion_unless_its_steps_are_given():
    def steps(basis, *overrides):
        return with_steps(composed("task=invert", *overrides).task, basis).steps

    assert steps("statistics") < steps("classes") == steps("prior")
    assert 4 * steps("classes", "experiment=quick") == steps("classes")
    assert steps("statistics", "experiment=quick", "task.steps=9") == 9


def test_a_model_without_statistics_gets_calmer_steps_unless_they_are_given():
    def adam(basis, *overrides):
        recipe = with_optimizer(composed("task=invert", *overrides).synthesis, basis)
        return recipe.momentum, -recipe.final_lr

    assert all(a < b for a, b in zip(adam("statistics"), adam("classes"), strict=True))
    assert adam("prior") == adam("classes") == adam("statistics", "synthesis=calibration")
    assert adam("classes", "synthesis.momentum=0", "synthesis.final_lr=1") == (0, -1)
    generator = composed("task=invert", "synthesis=generator").synthesis
    assert with_optimizer(generator, "classes") == generator


def test_stages_follow_the_model_unless_they_are_given():
    def sides(basis, *overrides):
        recipe = composed("task=invert", *overrides).synthesis
        return [side for side, _ in schedule_of(recipe, (224, 224), basis).sizes()]

    assert (sides("statistics"), sides("classes")) == ([112, 160, 224], [112, 161, 224])
    assert sides("classes", "synthesis.stages=[[0.75,1],[1,1]]") == [168, 224]
    assert sides("statistics", "synthesis=generator") == [224]


def test_only_small_images_are_varied():
    recipe = composed("task=invert").synthesis
    assert for_size(recipe, (224, 224)) == for_size(recipe, (800, 600)) == recipe
    tiny, middling = for_size(recipe, (32, 32)), for_size(recipe, (96, 96))
    assert (tiny.start, tiny.window) == (pytest.approx(1), pytest.approx(0))
    assert tiny.terms.class_.margin < middling.terms.class_.margin < recipe.terms.class_.margin
    fixed = composed("task=invert", "synthesis.vary_small=false").synthesis
    assert for_size(fixed, (32, 32)) == fixed


def test_a_setting_that_variety_overrules_gets_a_warning(capsys):
    recipe = composed("task=invert", "synthesis.start=0.3").synthesis
    for_size(recipe, (224, 224)), for_size(recipe, (32, 32))
    (line,) = capsys.readouterr().err.splitlines()
    assert "start=0.3 has no effect" in line


def test_large_images_are_made_as_for_calibration_unless_a_key_is_set():
    own = "+synthesis.terms.dark={_target_: torch:mean, weight: 5}"
    recipe = composed("student=pruned", "synthesis.noise=0.5", own).synthesis
    large, model = for_size(recipe, (224, 224)), composed("task=calibrate").synthesis
    assert for_size(recipe, (64, 64)) == recipe
    assert (large.zoom, large.stages, large.terms.class_) == (
        model.zoom,
        model.stages,
        model.terms.class_,
    )
    assert (large.noise, large.steps, large.terms.dark) == (0.5, recipe.steps, recipe.terms.dark)
    assert large.terms.disagreement.weight == 0
