"""Text recognisers that were trained with connectionist temporal classification (CTC)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.outputs.head import divergence
from deepinv.models.outputs.kind import OutputKind, Shown


class Text(OutputKind):
    """Logits of (images, steps, symbols). Fidelity is the share of equal decoded strings."""

    name = "sequence"
    passing_fidelity = 90.0
    is_spatial = True
    takes_logits = True
    measure = "the percentage of strings that are the same"
    onnx_name = "logits"
    fewest_images = 30
    has_choices = True
    blank = 0

    def adapt(self, output: Tensor, images: Tensor) -> None:
        """The blank is the first symbol or the last, whichever images without text bring out."""
        if output.ndim != 3:
            shape = tuple(output.shape)
            raise UserError(f"its output has shape {shape}, not (images, steps, symbols)")
        self.blank = 0 if output[..., 0].mean() >= output[..., -1].mean() else output.shape[2] - 1

    def decoded(self, output: Tensor) -> list[int]:
        """One image's best symbols, without repeats and blanks."""
        symbols = output.argmax(1).unique_consecutive().tolist()
        return [symbol for symbol in symbols if symbol != self.blank]

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return divergence(student.mT, teacher.mT, temperature)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        pairs = zip(map(self.decoded, output), map(self.decoded, reference), strict=True)
        return torch.tensor([(bool(x) and x == y, bool(x or y)) for x, y in pairs]).view(-1, 2)

    def choices(self, output: Tensor) -> Tensor:
        return output

    def without_bias(self, output: Tensor) -> Tensor:
        """Unchanged, since the blank is the likeliest symbol of real lines too."""
        return output

    def output_names(self, listed: Sequence[str]) -> Sequence[str]:
        """PaddleOCR lists neither the blank nor the space."""
        return ["", *listed, " "] if listed else listed

    def shown(self, output: Tensor) -> Shown:
        return Shown(symbols=self.decoded(output))
