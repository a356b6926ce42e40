"""The plan's rules for ``task=compare``: how the candidate is fed, and how it was likely made."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from deepinv.errors import UserError, error_context, setting, warn
from deepinv.images.drawing import drawn_images
from deepinv.jobs.probes import Probes
from deepinv.jobs.tasks.compare import Compare, name_of_candidate
from deepinv.models.candidates.candidate import Candidate, body_of
from deepinv.models.candidates.opening import open_candidate, open_original
from deepinv.models.candidates.tails import WithTail, check_tail
from deepinv.models.image_model import ImageModel
from deepinv.models.litert.runtime import Feeding
from deepinv.models.weights.channel_plan import plans_of
from deepinv.options import AUTO

_EXAMPLES = 8  # drawn images, on which a candidate is tried before any work
_OWN_INPUT = "images"  # the input's name in deepinv's files, and in those converted from them
_OWN_FILES = ("model.onnx", "model.tflite", "student.onnx", "student.pt2")
_SUSPECT_ERROR = 0.5  # a channel error at which no candidate passes
_FAR_CLOSER = 0.25  # a feeding with this share of the other's error is likely the right one
# A conversion may merge branches, drop a head for training, or add tables such as anchors.
_FEWEST_WEIGHTS_KEPT = 0.75
_MOST_WEIGHTS_KEPT = 2.0


def examples(probes: Probes) -> Tensor:
    """A few drawn images in the tone of the model's own. Every rank must call this."""
    context, tone = probes.context, probes.tone
    images = drawn_images(probes.model.input_size, context.rng.at("candidate"), slice(0, _EXAMPLES))
    return context.precision.place(images if tone is None else tone(images))


def _likely_feeding(fed: Callable[[Feeding], Candidate]) -> Feeding:
    """For a candidate that does not say how it is fed. That is mostly as the original is.

    Most of deepinv's own files say so only by their input's name. Other tools use that name too, so
    such a file gets the feeding with which it comes closer to the original.
    """
    usual = fed("as_original")
    may_be_own = usual.inputs.images.name == _OWN_INPUT
    if usual.error < _SUSPECT_ERROR and not may_be_own:
        return "as_original"
    try:
        like_own = fed("rgb_0_to_1")
    except UserError:  # as it is for a file that takes bytes
        return "as_original"
    if may_be_own and like_own.error < usual.error:
        return "rgb_0_to_1"
    if like_own.error < _FAR_CLOSER * usual.error:
        warn(
            "the candidate is fed as the original is, but comes far closer to it on RGB images "
            f"from 0 to 1. If it normalises them itself, set {setting('feed')}=rgb_0_to_1"
        )
    return "as_original"


def _opened(task: Compare, probes: Probes) -> Candidate:
    assert task.candidate is not None
    original, images, world = probes.model, examples(probes), probes.context.world
    subject = f"{setting('candidate')}={name_of_candidate(task.candidate)}"
    with world.sync_errors(), error_context(subject):
        runtime = open_candidate(task.candidate, is_trusted=task.trust_candidate)
        body = body_of(runtime, original)

    @cache
    def fed(feeding: Feeding) -> Candidate:
        return Candidate(runtime, body, original, feeding, images)

    def guess() -> Feeding:
        with error_context(subject):
            return _likely_feeding(fed)

    stated = runtime.feeding if task.feed == AUTO else task.feed
    feeding = stated or world.on_first_rank(guess)
    with world.sync_errors(), error_context(subject):
        candidate = fed(feeding)
        whole = candidate.for_user()
        if isinstance(whole, WithTail):
            check_tail(whole, candidate, original, images)
    return candidate


def candidate_of(task: Compare, probes: Probes) -> Candidate:
    """The task's candidate, which every rank opens once in a job."""
    return probes.once("candidate", partial(_opened, task, probes))


def _method_of_own_student(candidate: object) -> str | None:
    """How deepinv trained it, if it is a result's model, or a file beside a result's summary."""
    is_cut = is_student = False
    if isinstance(candidate, ImageModel):
        is_cut = bool(plans_of(candidate.network))
        is_student = candidate.outputs.sources is not None
    elif isinstance(candidate, Path) and candidate.name in _OWN_FILES:
        with suppress(OSError, ValueError):
            summary = json.loads(candidate.with_name("summary.json").read_bytes())
            is_cut = "recovered" in summary
            is_student = "teacher_accuracy" in summary
    if is_cut:
        return "pruning"
    return "distillation" if is_student else None


def likely_method(task: Compare, candidate: Candidate, probes: Probes) -> str:
    """The default of ``task.made_by``. Only a network of the original's size gets an estimate."""
    known = probes.context.world.on_first_rank(partial(_method_of_own_student, task.candidate))
    if known is not None:
        return known
    weights = candidate.runtime.weights
    original_weights = open_original(probes.model.network).weights
    if not (weights and original_weights):
        return "quantization"
    share = weights / original_weights
    if _FEWEST_WEIGHTS_KEPT <= share <= _MOST_WEIGHTS_KEPT:
        return "quantization"
    probes.note(
        f"The candidate has {share:.0%} of the original's weights, so it is judged as a new "
        f"student. If it is not one, set {setting('made_by')} to pruning or quantization"
    )
    return "distillation"
