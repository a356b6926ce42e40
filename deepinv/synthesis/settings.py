"""All that one synthesis needs to know of a job's plan. This module loads without PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from deepinv.options import Recipe, StatisticsOptions

if TYPE_CHECKING:
    from deepinv.images.tone import Tone

DRAWN_SHIFT = 0.06  # of the views through which drawn images are refined


@dataclass(frozen=True, kw_only=True)
class SynthesisSettings:
    """How many images to make, and how.

    Attributes:
        group_size: The most images that share one statistics loss.
        steps: The optimisation steps of each group.
        shift, flip: Of the views.
        classes: The target classes, as indices or names, which repeat. By default all.
        micro_batch: The most images in one pass through the model: part of a group, or several.
        groups_at_once: How many groups make a round. ``None`` means all of them.
        tone: That of drawn images, if they are to be darker or flatter than photographs.
    """

    recipe: Recipe
    images: int
    group_size: int
    steps: int
    shift: float
    flip: bool
    statistics: StatisticsOptions = field(default_factory=StatisticsOptions)
    classes: Sequence[int | str] | None = None
    micro_batch: int | None = None
    groups_at_once: int | None = None
    compile: bool | str = False
    tone: "Tone | None" = None


def are_groups_independent(recipe: Recipe, statistics: StatisticsOptions) -> bool:
    """Whether a rank can make a group by itself.

    A generator and carried statistics last from group to group. With the scope ``replica``, each
    rank's shard of a group is meant to have a loss of its own.
    """
    return recipe.source != "generator" and not statistics.carry and statistics.scope == "global"
