"""Models that describe an image by a vector."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.models.outputs.head import REGRESSION_WEIGHT
from deepinv.models.outputs.kind import OutputKind
from deepinv.models.outputs.structure import main_tensor
from deepinv.modules.channels import upcast


class Embedding(OutputKind):
    """A vector that is compared by its direction. Fidelity is the mean cosine."""

    name = "embedding"
    passing_fidelity = 97.0
    precedence = 2
    onnx_name = "embedding"
    measure = "the mean cosine of the two vectors, in percent"
    tensor_names = ("image_embeds", "pooler_output", "embedding", "logits")

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        x = main_tensor(output, cls.tensor_names) if main_tensor(output) is None else None
        return x is not None and x.shape[2:].numel() == 1

    def shaped(self, output: Tensor) -> Tensor:
        return output.flatten(1)

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        error = (upcast(student) - upcast(teacher)).square().sum(1)
        return REGRESSION_WEIGHT * error / upcast(teacher).square().sum(1).clamp(min=1e-12)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        cosines = F.cosine_similarity(upcast(output), upcast(reference)).nan_to_num(0).clamp(min=0)
        return torch.stack((cosines, torch.ones_like(cosines)), 1)
