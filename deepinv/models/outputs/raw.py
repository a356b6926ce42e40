"""Outputs whose meaning is unknown."""

from typing import Any

import torch
from torch import Tensor

from deepinv.models.outputs.head import REGRESSION_WEIGHT
from deepinv.models.outputs.kind import OutputKind
from deepinv.models.outputs.structure import plain_tree, rows
from deepinv.modules.outputs import Output, tensors_of


class Raw(OutputKind):
    """Any tensors, as detectors and regressors return.

    Fidelity is 100 less the root mean square error in percent of the values' spread, for the worst
    tensor.
    """

    name, passing_fidelity, precedence, is_spatial = "raw", 85.0, 0, True

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        return True

    @classmethod
    def select(cls, output: Any) -> Output:
        if hasattr(output, "to_tuple") and "logits" in output:  # Hugging Face adds inner states
            output = {k: v for k, v in output.items() if "hidden_state" not in k}
        return plain_tree(output)

    def _counted(self, output: Output) -> list[Tensor]:
        tensors = tensors_of(output)
        return [rows(tensors[index]) for index in self.energies]

    def scores(self, output: Output) -> Tensor:
        return torch.cat(self._counted(output), 1)

    def distillation_loss(self, student: Output, teacher: Output, temperature: float) -> Tensor:
        triples = zip(
            self._counted(student), self._counted(teacher), self.energies.values(), strict=True
        )
        errors = [(x - y).square().mean(1) / max(energy, 1e-12) for x, y, energy in triples]
        return REGRESSION_WEIGHT * torch.stack(errors).mean(0)

    def agreement(self, output: Output, reference: Output) -> Tensor:
        counts = []
        for x, y in zip(self._counted(output), self._counted(reference), strict=True):
            x, y = x.double(), y.double()
            terms = (x - y).square(), y.square(), y, torch.ones_like(y)
            counts.append(torch.stack([one.sum(1) for one in terms], 1))
        return torch.stack(counts, 1)

    def fidelity(self, counts: Tensor) -> Tensor:
        error, squares, total, count = counts.unbind(-1)
        spread = (squares - total.square() / count).clamp(min=1e-30)
        return 100 * (1 - (error / spread).sqrt()).clamp(min=0).amin(-1)
