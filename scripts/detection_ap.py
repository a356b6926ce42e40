"""An example of ``eval.metric``: a detector's AP at an overlap of 0.5, in percent.

    DETECTIONS=my_net.py:detections python train.py task=quantize model=... model.resize=stretch \\
        eval.data=scenes eval.metric=scripts/detection_ap.py:ap50

``eval.data`` holds ``images/`` and ``labels/`` in YOLO's text form. ``DETECTIONS`` names a function
from one image's output to its corners in [0, 1], scores and classes. Copy this file, and adapt it.
"""

import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from deepinv.imports import resolve

SIZE = int(os.environ.get("DETECTOR_SIZE", 352))


def overlaps(box: Tensor, others: Tensor) -> Tensor:
    """Intersection over union."""
    inner = torch.minimum(box[2:], others[:, 2:]) - torch.maximum(box[:2], others[:, :2])
    shared = inner.clamp(min=0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared)


def average_precision(hits: list[tuple[float, bool]], objects: int) -> float:
    """The area under the upper envelope of precision against recall."""
    is_hit = np.array([hit for _, hit in sorted(hits, key=lambda one: -one[0])], dtype=bool)
    precision = is_hit.cumsum() / np.arange(1, len(is_hit) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1][is_hit].sum() / objects)


def ap50(model: nn.Module, folder: Path) -> float:
    """``model`` takes RGB images in [0, 1], whether it is the original or the compressed one."""
    decode = resolve(os.environ["DETECTIONS"])
    device = next(model.buffers(), torch.zeros(())).device
    hits: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    objects: Counter[int] = Counter()
    for path in sorted((folder / "images").iterdir()):
        picture = Image.open(path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        image = torch.tensor(np.asarray(picture), device=device).permute(2, 0, 1) / 255
        labels = folder / "labels" / f"{path.stem}.txt"
        words = labels.read_text().split() if labels.exists() else []
        kinds, centres, sizes = (
            torch.tensor(list(map(float, words))).view(-1, 5).split([1, 2, 2], 1)
        )
        boxes, free = torch.cat((centres - sizes / 2, centres + sizes / 2), 1), kinds[:, 0].long()
        objects.update(free.tolist())
        found = zip(*decode(model(image[None])[0].cpu()), strict=True)
        for box, score, kind in sorted(found, key=lambda one: -one[1]):
            fits = overlaps(box, boxes) * (free == kind)
            if is_hit := bool((fits >= 0.5).any()):
                free[fits.argmax()] = -1
            hits[int(kind)].append((float(score), is_hit))
    return 100 * float(np.mean([average_precision(hits[k], count) for k, count in objects.items()]))
