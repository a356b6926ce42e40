"""What every task shares that ends in a verdict. This module loads without PyTorch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from deepinv.jobs.settings import Settings, Task
from deepinv.options import Weight

if TYPE_CHECKING:
    from deepinv.jobs.probes import Probes

_HELD_OUT_ON_EACH_GPU = 16  # one group of drawn images
_MOST_HELD_OUT = 512
_EXIT_NOT_PASSED = 3


class JudgedTask(Task):
    """A task whose stage ``judge`` sets a result beside the original.

    An earlier stage fills ``models``, ``eval_images`` and ``keeps_tail`` in the job's state.
    """

    min_fidelity: Annotated[Weight, Field(le=100)] | None = None  # below it, the job exits with 3

    # What the summary's keys call the original, as in teacher_accuracy.
    original_name: ClassVar[str] = "teacher"

    def is_new_student(self) -> bool:
        """Whether the result is another network, and not the original with changes."""
        raise NotImplementedError

    def is_trained(self) -> bool:
        """Whether the result is a smaller network that was trained, which may give up more."""
        raise NotImplementedError

    def is_pruned(self) -> bool:
        """Whether the result is the original with fewer channels."""
        raise NotImplementedError

    def remedies(self) -> list[str]:
        """What to try if the result fails."""
        raise NotImplementedError

    def with_holdout(self, plan: Settings, probes: "Probes") -> Settings:
        """``plan``, with the number of held-out images."""
        on_gpus = min(_MOST_HELD_OUT, _HELD_OUT_ON_EACH_GPU * plan.hardware.gpus)
        usual = 16 if self.is_quick() else 32
        return plan.with_defaults(eval={"holdout": max(usual, on_gpus)})

    def exit_status(self, summary: Mapping[str, Any]) -> int:
        """With ``min_fidelity``, 3 for anything but a pass."""
        if self.min_fidelity is None:
            return 0
        fidelity = summary.get("real_fidelity")
        if fidelity is None:
            fidelity = summary.get("fidelity")
        is_met = fidelity is not None and fidelity >= self.min_fidelity
        return 0 if is_met and summary.get("verdict") == "pass" else _EXIT_NOT_PASSED
