"""Find out which kind of output a network has, by running it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from deepinv.errors import UserError, setting, warn
from deepinv.models.outputs.kinds import (
    Classification,
    Embedding,
    Multilabel,
    OutputKind,
    Raw,
    Segmentation,
    main_tensor,
    plain_tree,
)
from deepinv.modules.outputs import tensors_of

KINDS: dict[str, Callable[[], OutputKind]] = {
    kind.name: kind for kind in (Classification, Multilabel, Segmentation, Embedding, Raw)
}
_RESHAPES = (
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Permute",
    "Transpose",
    "Clone",
    "Cat",
)


def guess_kind(output: Any, images: Tensor) -> str:
    """The kind for ``output="auto"``. Whatever has the shape of logits is a classifier."""
    logits, is_alone = main_tensor(output), len(tensors_of(plain_tree(output))) == 1
    if logits is not None and logits.ndim == 2 and logits.shape[1] > 1:
        return "classification"
    vector = main_tensor(output, Embedding.tensor_names) if logits is None else None
    if vector is not None and vector.shape[2:].numel() == 1:
        return "embedding"
    if logits is not None and is_alone and logits.shape[2:] == (1, 1) and logits.shape[1] > 1:
        return "classification"
    if logits is not None and is_alone and logits.numel() == len(images):
        warn(f"the single output is read as a logit. For a regressor, set {setting('output')}=raw")
        return "multilabel"
    is_named = isinstance(output, dict) and not output.keys().isdisjoint(Segmentation.tensor_names)
    dense = main_tensor(output, Segmentation.tensor_names) if is_alone or is_named else None
    if dense is not None and dense.ndim == 4 and dense.is_floating_point():
        # The maps of a detector's head are coarser than a quarter of the image.
        sides = zip(dense.shape[2:], images.shape[2:], strict=True)
        if all(4 * side >= full >= side for side, full in sides):
            return "segmentation"
    return "raw"


def last_activation(output: Tensor) -> str | None:
    """``softmax`` or ``sigmoid``, if ``output`` holds probabilities. It needs its graph."""
    values = output.detach()
    if output.shape[1] > 1 and (values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-4).all():
        return "softmax"
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return "sigmoid" if node is not None and node.name().startswith("Sigmoid") else None


def measured_raw(outputs: dict[int, Any]) -> Raw:
    """The kind for a raw output, given one for each of two batch sizes."""
    (count, first), (other_count, second) = ((k, tensors_of(v)) for k, v in outputs.items())
    energies = {
        index: max(float(x.detach().double().square().mean()), 1e-12)
        for index, (x, y) in enumerate(zip(first, second, strict=False))
        if len(first) == len(second)
        and x.is_floating_point()
        and x.numel()
        and x.shape[:1] == (count,)
        and y.shape == (other_count, *x.shape[1:])
    }
    if not energies:
        raise UserError(
            "none of its outputs is a float tensor with a row for each image. Give a detector "
            "that ends before its non-maximum suppression"
        )
    return Raw(energies)
