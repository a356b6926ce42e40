"""``Statistics``: the moments of a data set, and the file that holds them.

The file has ``<layer>.count``, ``<layer>.mean`` and ``<layer>.var``. Those of classes have a row
for each entry of ``classes``, and are named ``<layer>.class_count`` and so on.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from deepinv.errors import UserError, error_context, setting
from deepinv.files import replacing, save_tensors
from deepinv.statistics.moments import Moments, pool
from deepinv.statistics.origin import Origin, Preprocessing

FILE = "moments.safetensors"
OWN_VIEW = "function"  # stands for a view that a file cannot hold

Targets = Mapping[str, Moments]


def _merged(left: Targets, right: Targets) -> dict[str, Moments]:
    return {**left, **right} | {name: left[name] + right[name] for name in left if name in right}


class Statistics(dict[str, Moments]):
    """A dict of ``Moments`` by layer name, as ``record_statistics`` returns it.

    The sum ``a + b``, or ``sum(shards)``, has the statistics of all their data together.

    Attributes:
        classes: For each label, such a dict for the samples of that class alone.
        at: ``"input"`` or ``"output"``, or ``None`` if it is not known where they were measured.
        views: The axis of the channels for each layer that was given one, or ``"function"``.
        origin: The weights and the preprocessing that they were measured with, as far as known.
    """

    origin = Origin()  # of those that an earlier version pickled

    def __init__(
        self,
        moments: Targets | None = None,
        classes: Mapping[int, Targets] | None = None,
        at: str | None = None,
        views: Mapping[str, int | str] | None = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(moments or {})
        self.classes = {label: dict(one) for label, one in sorted((classes or {}).items())}
        self.at, self.views = at, dict(views or {})
        self.origin = origin or Origin()

    @classmethod
    def of(cls, targets: Targets | None) -> "Statistics":
        if isinstance(targets, cls):
            return targets
        items = (targets or {}).items()
        return cls({k: Moments(int(n), mean.detach(), var.detach()) for k, (n, mean, var) in items})

    def check(self, model: nn.Module, preprocessing: Preprocessing | None = None) -> None:
        """Raise ``ValueError`` if they were measured with other weights or other preprocessing."""
        if self.origin == Origin():
            return
        if difference := self.origin.difference(Origin.of(model, preprocessing)):
            raise ValueError(
                f"the statistics were measured with {difference}. Record them again, or pass "
                "targets.for_any_model() to use them all the same"
            )

    def for_any_model(self) -> "Statistics":
        """The same statistics without their ``origin``, so that no model or sum refuses them."""
        return Statistics(self, self.classes, self.at, self.views)

    def __radd__(self, other: object) -> "Statistics":
        return self + Statistics() if other == 0 else NotImplemented  # as in sum()

    def __add__(self, other: "Statistics") -> "Statistics":
        if not isinstance(other, Statistics):
            return NotImplemented
        if not (self and other):
            kept = self or other
            return Statistics(kept, kept.classes, kept.at, kept.views, kept.origin)
        if difference := self.origin.difference(other.origin):
            raise ValueError(
                f"cannot merge statistics that were measured with {difference}. To merge them all "
                "the same, write a.for_any_model() + b"
            )
        shared = self.keys() & other.keys()
        if self.at != other.at or any(self.views.get(k) != other.views.get(k) for k in shared):
            raise ValueError("cannot merge statistics that differ in `at` or in a layer's view")
        classes = {
            label: _merged(self.classes.get(label, {}), other.classes.get(label, {}))
            for label in self.classes | other.classes
        }
        views, origin = self.views | other.views, self.origin.shared_with(other.origin)
        return Statistics(_merged(self, other), classes, self.at, views, origin)

    def to(self, device: torch.device | str) -> "Statistics":
        def moved(moments: Targets) -> Targets:
            return {name: pool([one], torch.device(device)) for name, one in moments.items()}

        classes = {label: moved(one) for label, one in self.classes.items()}
        return Statistics(moved(self), classes, self.at, self.views, self.origin)

    def tensors(self) -> dict[str, Tensor]:
        """As the file holds them."""
        tensors = {"classes": torch.tensor(list(self.classes))} if self.classes else {}
        for name, whole in self.items():
            unseen = Moments(0, torch.zeros_like(whole.mean), torch.zeros_like(whole.var))
            rows = [one.get(name, unseen) for one in self.classes.values()]
            for index, field in enumerate(Moments._fields):
                tensors[f"{name}.{field}"] = torch.as_tensor(whole[index]).detach().cpu().clone()
                if rows:
                    column = [torch.as_tensor(row[index]).detach().cpu() for row in rows]
                    tensors[f"{name}.class_{field}"] = torch.stack(column)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Statistics":
        """The inverse of ``tensors``, which checks what it reads."""
        labels = [int(label) for label in tensors.get("classes", ())]
        names = dict.fromkeys(key.rpartition(".")[0] for key in tensors if key != "classes")
        kinds = ("", "class_") if labels else ("",)
        keys = {f"{name}.{kind}{x}" for name in names for kind in kinds for x in Moments._fields}
        if tensors.keys() - {"classes"} != keys:
            raise UserError("it does not hold the moments that an inspection or a recording saves")
        found = cls({}, {label: {} for label in labels})
        for name in names:
            whole, *by_class = ([tensors[f"{name}.{k}{x}"] for x in Moments._fields] for k in kinds)
            _check(name, (), *whole)
            found[name] = Moments(int(whole[0]), *whole[1:])
            for columns in by_class:
                _check(name, (len(labels),), *columns)
                for label, count, mean, var in zip(labels, *columns, strict=True):
                    if count:
                        found.classes[label][name] = Moments(int(count), mean, var)
        return found

    def write(self, path: Path) -> None:
        origin = self.origin.as_dict()
        where = {"layers": list(self), "at": self.at, "views": self.views, "origin": origin}
        save_tensors(self.tensors(), path, {"deepinv": json.dumps(where)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. One rank may call this, or all."""
        with replacing(Path(path).expanduser(), os.getpid()) as draft:
            self.write(draft)


def _check(name: str, rows: tuple[int, ...], count: Tensor, mean: Tensor, var: Tensor) -> None:
    if not (mean.ndim and mean.shape == var.shape and count.shape == mean.shape[:-1] == rows):
        raise UserError(f"the moments for {name} have shapes that do not fit together")
    if not (mean.isfinite().all() and var.isfinite().all() and (var >= 0).all()):
        raise UserError(f"the moments for {name} are not finite, or negative")


def load_statistics(path: str | os.PathLike[str]) -> Statistics:
    """Read what ``Statistics.save`` or ``task=inspect`` wrote, from the file or its run folder."""
    path = Path(path).expanduser()
    path = path / FILE if path.is_dir() else path
    with error_context(f"cannot read {path}"), safe_open(path, "pt") as file:
        # Copies, since the file may be written again while they are in use.
        found = Statistics.from_tensors({key: file.get_tensor(key).clone() for key in file.keys()})  # noqa: SIM118
        if not found:
            raise UserError("it holds no moments")
        where = json.loads((file.metadata() or {}).get("deepinv", "{}"))
        in_order = {name: found[name] for name in where.get("layers", found)}
        origin = Origin(**where.get("origin", {}))
        return Statistics(in_order, found.classes, where.get("at"), where.get("views"), origin)


def read_targets(path: Path | None) -> Statistics:
    with error_context(setting("statistics_targets")):
        return Statistics() if path is None else load_statistics(path)


def target_tensors(targets: Targets) -> dict[str, list[Tensor]]:
    """The entry of ``targets`` among a job's inputs."""
    groups = [targets, *Statistics.of(targets).classes.values()]
    tensors = [x for group in groups for _, one in sorted(group.items()) for x in one[1:]]
    return {"statistics_targets": tensors} if targets else {}
