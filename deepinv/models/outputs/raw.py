"""Outputs whose meaning is unknown."""

from typing import Any

import torch
from torch import Tensor

from deepinv.models.outputs.kind import OutputKind
from deepinv.models.outputs.structure import plain_tree, rows
from deepinv.modules.outputs import Output


class Raw(OutputKind):
    """Any tensors. Fidelity is 100 less the channel error in percent, for the worst of them."""

    name = "raw"
    passing_fidelity = 80.0
    precedence = 0
    is_spatial = True

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        return True

    @classmethod
    def select(cls, output: Any) -> Output:
        if hasattr(output, "to_tuple") and "logits" in output:  # Hugging Face adds inner states
            output = {k: v for k, v in output.items() if "hidden_state" not in k}
        return plain_tree(output)

    def adapt(self, output: Output, images: Tensor) -> None:
        """Scores that are nearly always low mark a detector, whose boxes survive more error."""
        if any(channels.is_score.any() for channels in self.channels.values()):
            self.passing_fidelity = 70.0

    def scores(self, output: Output) -> Tensor:
        return torch.cat([rows(x) for x in self.counted(output)], 1)
