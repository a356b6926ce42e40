"""The batches of an inversion, as the command line and ``deepinv.invert`` both make them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from deepinv.config import Making
from deepinv.data.labels import ClassNames
from deepinv.distributed.group import even_batches
from deepinv.errors import JobError, warn
from deepinv.runtime.context import Context
from deepinv.synthesis.loop import Round, Synthesis, balanced_labels
from deepinv.synthesis.objective import Losses

_FEWEST_ON_A_GPU = 16


def class_index(given: int | str, classes: Sequence[str]) -> int:
    found = ClassNames(classes).find(given) if isinstance(given, str) else []
    if not found and str(given).isdecimal() and int(given) < len(classes):
        return int(given)
    if len(found) > 1:
        raise JobError(f"task.classes has {given}, which names classes {found}. Give an index")
    if not found:
        raise JobError(
            f"task.classes has {given}, which is neither the name of a class nor an index from 0 "
            f"to {len(classes) - 1}"
        )
    return found[0]


class Batches:
    """Which images each batch holds. The classes take turns, so any count is balanced."""

    def __init__(self, task: Making, classes: Sequence[str], context: Context) -> None:
        self._steps, self.spans = task.steps, even_batches(task.images, task.batch_size)
        self._order = context.draws.at("classes").permutation(len(classes)).tolist()
        if task.classes is not None:
            self._order = [class_index(one, classes) for one in task.classes]
        ranks = context.group.size
        fewest = min(map(len, self.spans)) // ranks
        if context.world.device.type == "cuda" and fewest < _FEWEST_ON_A_GPU:
            warn(
                f"task.batch_size={task.batch_size} and task.images={task.images} leave a GPU "
                f"with {fewest} image(s), too few to keep it busy. Raise both to "
                f"{_FEWEST_ON_A_GPU * ranks} or more"
            )

    def make(
        self,
        synthesis: Synthesis,
        watch: Callable[[int, int, Losses], None] | None = None,
        first: int = 0,
    ) -> Iterator[tuple[range, Round]]:
        """``watch`` gets the batch's number, the step within it, and this rank's losses."""
        for index, span in enumerate(self.spans[first:], first):
            labels = balanced_labels(span.start, len(span), self._order)
            yield span, synthesis.run(index, labels, self._steps, watch and partial(watch, index))
