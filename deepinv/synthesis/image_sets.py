"""A fixed number of synthetic images: measured as they are made, or kept as bytes."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects, gather_shards
from deepinv.evaluation.image_evaluator import ImageEvaluator
from deepinv.execution.context import Context
from deepinv.execution.progress import Metrics, StepProgress
from deepinv.execution.state import Blob, State
from deepinv.images.drawing import drawn_images
from deepinv.images.folders import to_uint8
from deepinv.images.gallery import Gallery
from deepinv.images.noise import noise_images
from deepinv.images.tone import Tone
from deepinv.models.image_model import ImageModel
from deepinv.options import Recipe, recipes, validated
from deepinv.synthesis.builder import build_synthesis
from deepinv.synthesis.engine import Synthesis, Wave
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.settings import DRAWN_SHIFT, SynthesisSettings
from deepinv.trees import merged

_FEW_CLASSES = 9  # with ten, the class term made no estimate worse, and with two it did


class KeptImages:
    """The images of a synthesis, as bytes on the CPU of every rank."""

    def __init__(self, synthesis: Synthesis) -> None:
        self._synthesis = synthesis
        self._waves: list[Tensor] = []

    def add(self, wave: Wave) -> Metrics:
        self._waves.append(self._synthesis.gather_wave(wave, to_uint8(wave.images)).cpu())
        return {}

    def pixels(self) -> Tensor:
        return torch.cat(self._waves)

    def state_dict(self) -> State:
        blocks = [Blob(f"images-{index}", wave.clone) for index, wave in enumerate(self._waves)]
        return {"blocks": blocks}

    def load_state_dict(self, state: State) -> None:
        self._waves = [block.read() for block in state["blocks"]]


class Inversion:
    """A synthesis with metrics, which are those of its images once they are rounded to bytes.

    ``synthetic`` measures all of them, and ``noise`` one group of noise in their place. The models
    get up to ``eval_batch_size`` images at a time. Every rank must make the same calls.
    """

    def __init__(
        self,
        settings: SynthesisSettings,
        guidance: Guidance,
        context: Context,
        *,
        eval_batch_size: int,
        verifier: ImageModel | None = None,
        student: ImageModel | None = None,
    ) -> None:
        self.synthesis = build_synthesis(settings, guidance, context, student)
        self.steps = settings.steps * len(self.synthesis.spans)
        self.eval_batch_size = min(eval_batch_size, settings.micro_batch or settings.group_size)
        self._guidance, self._context, self._verifier = guidance, context, verifier
        self.synthetic, self.noise = self.evaluator(), self.evaluator()

    def evaluator(self) -> ImageEvaluator:
        """One that measures another set of images in the same way."""
        model, targets = self._guidance.guided_model(), self._guidance.targets
        return ImageEvaluator(
            model, self._verifier, targets, self._context, batch_size=self.eval_batch_size
        )

    def gaps(self) -> dict[str, dict[str, float]]:
        """For both sets of images, the gap at each layer."""
        return {"synthetic": self.synthetic.moments.gaps, "noise": self.noise.moments.gaps}

    def state_dict(self) -> State:
        return {
            "synthesis": self.synthesis.state_dict(),
            "synthetic": self.synthetic.state_dict(),
            "noise": self.noise.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.synthesis.load_state_dict(state["synthesis"])
        self.synthetic.load_state_dict(state["synthetic"])
        self.noise.load_state_dict(state["noise"])

    def run(self, progress: StepProgress, gallery: Gallery, keep: Callable[[Wave], object]) -> None:
        """Make the groups that are still missing. ``keep`` and ``gallery`` get their images."""

        def on_wave(wave: Wave) -> Metrics:
            keep(wave)
            pixels = to_uint8(wave.images)
            self._show(wave, pixels, gallery)
            self.synthetic.add(self._context.precision.from_uint8(pixels), wave.labels)
            if wave.span.start == 0:
                self._measure_noise()
            return {"images/made": wave.span.stop, "images/gap": self.synthetic.moments.gap}

        progress.track("inversion", self)
        groups = len(self.synthesis.spans)
        with closing(self.synthesis), progress.loop():
            if self.synthesis.finished < groups:
                self.synthesis.run(groups, progress, on_wave)
                progress.safe_point(force=True)

    def _show(self, wave: Wave, pixels: Tensor, gallery: Gallery) -> None:
        """The ranks send each other only the few images that ``gallery`` has room for."""
        labels = self.synthesis.labels_of(wave.span)
        positions = gallery.room_for(labels)
        if not positions:
            return
        numbers = [wave.span[position] for position in positions]
        rows = [number - wave.numbers.start for number in numbers if number in wave.numbers]
        by_rank = all_gather_objects(pixels.cpu()[rows], self._context.world.host_group)
        gallery.add(torch.cat(by_rank), labels[positions])

    def _measure_noise(self) -> None:
        context, first_group = self._context, self.synthesis.spans[0]
        shard = context.group.shard(len(first_group))
        images = noise_images(self._guidance.model, context.rng.at("noise"), shard, context)
        self.noise.add(images, self.synthesis.labels_of(first_group[shard]))


def drawn_settings(images: int, group_size: int, steps: int | None = None) -> SynthesisSettings:
    """The settings of the recipe ``drawn`` as it is written, whatever the job's own recipe."""
    recipe = validated(Recipe, recipes()["drawn"])
    return SynthesisSettings(
        recipe=recipe,
        images=images,
        group_size=group_size,
        steps=steps or recipe.steps,
        shift=DRAWN_SHIFT,
        flip=False,
    )


def held_out_settings(
    settings: SynthesisSettings, guidance: Guidance, tone: Tone | None
) -> SynthesisSettings:
    """``drawn_settings`` for images on which a result is compared with its original.

    A few classes all show in the drawings by themselves. Aiming at them would drive features
    further than real images do, into the clipping of a quantizer that has seen only those.
    """
    recipe, model = settings.recipe, guidance.model
    if model.kind.is_classifier and len(model.classes) <= _FEW_CLASSES and guidance.has_statistics:
        recipe = validated(Recipe, merged(recipes()["drawn"], {"terms": {"class": {"weight": 0}}}))
    return replace(settings, recipe=recipe, tone=tone)


def synthesise(
    name: str,
    settings: SynthesisSettings,
    guidance: Guidance,
    context: Context,
    progress: StepProgress,
) -> Tensor:
    """A set of images as bytes, from the random stream called ``name``. All ranks call this."""
    synthesis = build_synthesis(settings, guidance, replace(context, rng=context.rng.at(name)))
    kept = KeptImages(synthesis)
    progress.track("synthesis", synthesis)
    progress.track("images", kept)
    label = f"making {settings.images} images ({name})"
    with closing(synthesis), progress.loop():
        synthesis.run_with_bar(label, len(synthesis.spans), progress, kept.add)
    return kept.pixels()


def unrefined_drawings(count: int, model: ImageModel, context: Context) -> Tensor:
    """Drawn images as bytes, which have had no step. All ranks call this."""
    shard = context.group.shard(count)
    pixels = to_uint8(drawn_images(model.input_size, context.rng.at("plain"), shard))
    return gather_shards(pixels.to(context.world.device), count, context.group).cpu()
