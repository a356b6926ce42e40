"""What a model's output means: its target in synthesis, its distillation loss and its fidelity.

To add a kind, subclass ``OutputKind``, and list it in ``output_detection.py`` and ``ModelOptions``.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.errors import UserError
from deepinv.modules.channels import upcast
from deepinv.modules.outputs import Output, tensors_of

# Brings a relative squared error to the size of a classifier's loss, so one set of weights serves.
_REGRESSION_WEIGHT = 30.0


def main_tensor(output: Any, names: Sequence[str] = ("logits",)) -> Tensor | None:
    """The tensor of an output that has one of ``names``, is alone in a dict, or is first."""
    for name in names:
        found = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(found, Tensor):
            return found
    if isinstance(output, Mapping) and len(output) == 1:
        output = next(iter(output.values()))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def _rows(x: Tensor) -> Tensor:
    return upcast(x).flatten(1) if x.ndim > 1 else upcast(x)[:, None]


def _two_sided(logits: Tensor) -> Tensor:
    """A single logit as those of "no" and "yes"."""
    return torch.cat((torch.zeros_like(logits), logits), 1) if logits.shape[1] == 1 else logits


class OutputKind:
    """The base of all kinds. Methods take whole batches, and return one row for each image.

    ``passing_fidelity`` is the least with which a compressed model passes, and ``crops`` is how
    many views of held-back images it takes to estimate it.
    """

    name: str
    has_classes = False
    passing_fidelity: float
    crops = 128
    tensor_names: tuple[str, ...] = ("logits",)

    def select(self, output: Any, images: Tensor) -> Output:
        """What counts of the network's own ``output``."""
        if (tensor := main_tensor(output, self.tensor_names)) is None:
            raise UserError(
                f"its output, a {type(output).__name__}, has no tensor "
                f"called {self.tensor_names[0]}"
            )
        return self._shaped(tensor, images)

    def _shaped(self, tensor: Tensor, images: Tensor) -> Tensor:
        return tensor

    def scores(self, output: Output) -> Tensor:
        """A logit for each class; for a kind without classes, the output's values."""
        return _rows(output)

    def target_loss(self, output: Output, labels: Tensor, margin: float) -> Tensor:
        """How far each image is from showing its class. Only for a kind with classes."""
        raise NotImplementedError

    def distillation_loss(self, student: Output, teacher: Output, temperature: float) -> Tensor:
        raise NotImplementedError

    def agreement(self, output: Output, reference: Output) -> Tensor:
        """Counts that can be summed over images, and that ``fidelity`` reads."""
        raise NotImplementedError

    def fidelity(self, counts: Tensor) -> Tensor:
        """From 0 to 100. By default, the counts are those of agreements and of chances."""
        return torch.where(counts[..., 1] > 0, 100 * counts[..., 0] / counts[..., 1], 100.0)


class Classification(OutputKind):
    """One logit for each class. Fidelity is top-1 agreement."""

    name, has_classes, passing_fidelity, crops = "classification", True, 92.0, 512

    def _shaped(self, tensor: Tensor, images: Tensor) -> Tensor:
        if tensor.ndim == 1 and len(images) == 1:  # the network ends in squeeze()
            tensor = tensor[None]
        if tensor.ndim == 4 and tensor.shape[2:] == (1, 1):
            tensor = tensor.flatten(1)
        if tensor.ndim != 2 or tensor.shape[1] < 2:
            raise UserError(f"its output has shape {tuple(tensor.shape)}, not (images, 2+ classes)")
        return tensor

    def target_loss(self, output: Tensor, labels: Tensor, margin: float) -> Tensor:
        """Softplus of ``margin`` minus the log-odds of the class. At 0 it is cross-entropy.

        Cross-entropy stops pulling once the model is sure, long before a second model would be.
        """
        handicap = torch.zeros_like(output).scatter_(1, labels[:, None], margin)
        return F.cross_entropy(output - handicap, labels, reduction="none")

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """The KL divergence of soft labels (Hinton et al. 2015)."""
        logs = [(upcast(_two_sided(x)) / temperature).log_softmax(1) for x in (student, teacher)]
        return F.kl_div(logs[0], logs[1], log_target=True, reduction="none").sum(1) * temperature**2

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        same = _rows(_two_sided(output).argmax(1) == _two_sided(reference).argmax(1))
        return torch.stack((same.sum(1), torch.ones_like(same).sum(1)), 1)


class Segmentation(Classification):
    """Logits for each pixel, or one for a mask. Fidelity is the share of pixels that agree."""

    name, passing_fidelity, crops = "segmentation", 95.0, 128
    tensor_names = ("logits", "out")

    def _shaped(self, tensor: Tensor, images: Tensor) -> Tensor:
        tensor = tensor[:, None] if tensor.ndim == 3 else tensor
        if tensor.ndim != 4:
            raise UserError(
                f"its output has shape {tuple(tensor.shape)}, not (images, classes, height, width)"
            )
        return tensor

    def _centre(self, output: Tensor) -> Tensor:
        rows, columns = (slice(side // 3, side - side // 3) for side in output.shape[2:])
        return upcast(_two_sided(output[:, :, rows, columns]))

    def scores(self, output: Tensor) -> Tensor:
        return self._centre(output).mean((2, 3))

    def target_loss(self, output: Tensor, labels: Tensor, margin: float) -> Tensor:
        """The class is asked of the middle third, and the rest is free."""
        pixels = self._centre(output).flatten(2).mT
        each = labels.repeat_interleave(pixels.shape[1])
        return super().target_loss(pixels.flatten(0, 1), each, margin).view(len(labels), -1).mean(1)

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return super().distillation_loss(student, teacher, temperature).mean((1, 2))


class Multilabel(OutputKind):
    """An independent logit for each label. Fidelity is the overlap of the labels that are given.

    With a single logit it is the share of equal decisions.
    """

    name, has_classes, passing_fidelity, crops = "multilabel", True, 85.0, 512

    def _shaped(self, tensor: Tensor, images: Tensor) -> Tensor:
        return tensor.reshape(images.shape[0], -1) if tensor.ndim < 2 else tensor.flatten(1)

    def scores(self, output: Tensor) -> Tensor:
        return _two_sided(upcast(output))

    def target_loss(self, output: Tensor, labels: Tensor, margin: float) -> Tensor:
        both = torch.cat((-output, output), 1) if output.shape[1] == 1 else output
        return F.softplus(margin - both.gather(1, labels[:, None])[:, 0])

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """The divergence of each label's soft decision, summed."""
        x, y = (upcast(one).reshape(-1, 1) for one in (student, teacher))
        return Classification().distillation_loss(x, y, temperature).view(student.shape).sum(1)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        if output.shape[1] == 1:
            return Classification().agreement(output, reference)
        given, expected = output > 0, reference > 0
        return torch.stack(((given & expected).sum(1), (given | expected).sum(1)), 1).float()


class Embedding(OutputKind):
    """A vector that is compared by its direction. Fidelity is the mean cosine."""

    name, passing_fidelity = "embedding", 97.0
    tensor_names = ("image_embeds", "pooler_output", "embedding", "logits")

    def _shaped(self, tensor: Tensor, images: Tensor) -> Tensor:
        return tensor[None] if tensor.ndim == 1 else tensor.flatten(1)

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        error = (upcast(student) - upcast(teacher)).square().sum(1)
        return _REGRESSION_WEIGHT * error / upcast(teacher).square().sum(1).clamp(min=1e-12)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        cosines = F.cosine_similarity(upcast(output), upcast(reference)).clamp(min=0)
        return torch.stack((cosines, torch.ones_like(cosines)), 1)


def plain_tree(output: Any) -> Output:
    """The tensors of ``output`` in plain dicts and tuples, or ``None`` if it has none."""
    if hasattr(output, "__dict__") and not isinstance(output, Tensor | Mapping):
        output = vars(output)
    if isinstance(output, Mapping):
        return {k: tree for k, v in output.items() if (tree := plain_tree(v)) is not None} or None
    if isinstance(output, tuple | list):
        return tuple(tree for tree in map(plain_tree, output) if tree is not None) or None
    return output if isinstance(output, Tensor) else None


class Raw(OutputKind):
    """Any tensors, as detectors and regressors return.

    Fidelity is 100 less the root mean square error in percent of the values' spread, for the worst
    tensor. ``energies`` has the mean square of each tensor that counts, by its place in the output.
    """

    name, passing_fidelity = "raw", 85.0

    def __init__(self, energies: Mapping[int, float] | None = None) -> None:
        self.energies = energies or {}

    def select(self, output: Any, images: Tensor) -> Output:
        if hasattr(output, "to_tuple") and "logits" in output:  # Hugging Face adds inner states
            output = {k: v for k, v in output.items() if "hidden_state" not in k}
        if (tree := plain_tree(output)) is None:
            raise UserError(f"its output, a {type(output).__name__}, holds no tensor")
        return tree

    def _counted(self, output: Output) -> list[Tensor]:
        tensors = tensors_of(output)
        return [_rows(tensors[index]) for index in self.energies]

    def scores(self, output: Output) -> Tensor:
        return torch.cat(self._counted(output), 1)

    def distillation_loss(self, student: Output, teacher: Output, temperature: float) -> Tensor:
        triples = zip(
            self._counted(student), self._counted(teacher), self.energies.values(), strict=True
        )
        errors = [(x - y).square().mean(1) / energy for x, y, energy in triples]
        return _REGRESSION_WEIGHT * torch.stack(errors).mean(0)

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
