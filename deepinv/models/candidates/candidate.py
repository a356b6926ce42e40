"""A candidate as a model that answers in the original's form."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.errors import error_context
from deepinv.models.candidates.endings import ending_like, ending_of
from deepinv.models.candidates.inputs import Inputs, is_original_nhwc
from deepinv.models.candidates.outputs import names_in_files, pair_outputs
from deepinv.models.candidates.runtime import Runtime
from deepinv.models.candidates.tails import WithTail, has_tail
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.models.litert.runtime import Feeding
from deepinv.models.onnx.runtime import in_batches
from deepinv.models.outputs.channels import channel_error
from deepinv.models.outputs.structure import named_tensors, with_tensors
from deepinv.modules.outputs import tensors_of

Endings = dict[str, str | None]


def body_of(runtime: Runtime, original: ImageModel) -> Runtime:
    """The part of a candidate that is compared: without a tail, or the rounding of a softmax."""
    if original.has_tail:
        names = list(names_in_files(original).values())
        runtime = runtime.reading(names) or runtime.without_tail()
    return runtime.with_exact_softmax()


class Candidate(ModelBase):
    """The network in ``runtime``, from RGB images in [0, 1] to what the ``original`` returns.

    ``body`` is its ``body_of``. It is tried on the ``examples``, and refused if its inputs or
    outputs are not the original's.

    Attributes:
        endings: By head, the last activation of the candidate where the original has another.
        error: Its channel error on the examples.
        keeps_tail: Whether it has the original's tail.
    """

    _original: ImageModel

    @torch.no_grad()
    def __init__(
        self,
        runtime: Runtime,
        body: Runtime,
        original: ImageModel,
        feeding: Feeding,
        examples: Tensor,
    ) -> None:
        super().__init__(replace(original.outputs, sources=None))
        self.runtime = runtime
        self.feeding = feeding
        self.inputs = Inputs(runtime, original, feeding)
        self._body = body
        vars(self)["_original"] = original  # as a child, it would be among the layers
        first_inputs = self.inputs.of_one(examples[0])
        with error_context(f"it fails in {runtime.name}"):
            outputs = body.run(first_inputs)
        self._pairings = pair_outputs(
            original,
            outputs,
            batch=self.inputs.batch,
            moved_channels=self.inputs.is_nhwc - is_original_nhwc(original),
        )
        found, expected = self._tensors(examples), self._tensors_of_original(examples)
        self.endings = self._other_endings(found, expected)
        self.error = self._error(found, expected)
        self.keeps_tail = original.has_tail and has_tail(
            original, whole=runtime.run(first_inputs), body=outputs
        )

    def _run_once(self, batch: Tensor) -> list[Tensor]:
        with error_context(f"the candidate fails in {self.runtime.name}"):
            outputs = self._body.run(self.inputs(batch))
            return [outputs[pairing.source].to(batch.device) for pairing in self._pairings]

    def _tensors(self, images: Tensor) -> dict[str, Tensor]:
        """Its outputs by the original's heads, in their shapes."""
        axes = [pairing.batch_axis for pairing in self._pairings]
        outputs = tensors_of(in_batches(self._run_once, images, self.inputs.batch, axes))
        tensors = {}
        for pairing, y in zip(self._pairings, outputs, strict=True):
            rows = y.to(images.dtype) if y.is_floating_point() else y
            tensors[pairing.head.name] = pairing.arranged(rows)
        return tensors

    def _tensors_of_original(self, images: Tensor) -> dict[str, Tensor]:
        output = self._original.outputs.as_original(self._original.run(images))
        heads = self.outputs.heads
        return {name: heads[name].reshaped(y) for name, y in named_tensors(output).items()}

    def _other_endings(self, found: dict[str, Tensor], expected: dict[str, Tensor]) -> Endings:
        endings = {}
        for name, y in found.items():
            head = self.outputs.heads[name]
            may_be_logits = name == self.outputs.main and self.kind.takes_logits
            if not (head.ends_in or may_be_logits):
                continue
            ending = ending_of(y, head, expected[name])
            if ending != head.ends_in:
                endings[name] = ending
        return endings

    def _with_endings(self, found: dict[str, Tensor], expected: dict[str, Tensor]) -> Any:
        """What it has ``found``, in the original's form and with its last activations."""
        tensors = dict(found)
        for name, ending in self.endings.items():
            head = self.outputs.heads[name]
            tensors[name] = ending_like(head, found[name], ending, expected[name])
        return with_tensors(self.outputs.form, tensors)

    def _error(self, found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
        outputs = self._with_endings(found, expected), with_tensors(self.outputs.form, expected)
        compared, reference = (list(self.outputs.compared(output).values()) for output in outputs)
        return channel_error(compared, reference)

    def run(self, images: Tensor) -> Any:
        expected = self._tensors_of_original(images) if self.endings else {}
        return self._with_endings(self._tensors(images), expected)

    def for_user(self) -> nn.Module:
        if self.keeps_tail:
            return WithTail(self.runtime, self.inputs, self._original)
        return super().for_user()
