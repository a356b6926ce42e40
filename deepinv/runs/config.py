"""The settings that only the command line has: its run folder, its checkpoints and wandb."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool

from deepinv.jobs.settings import Settings
from deepinv.options import AUTO, Count, Location, Options
from deepinv.trees import Tree


class WandbOptions(Options):
    """What is not given comes from wandb's own variables, such as ``WANDB_PROJECT``."""

    mode: Literal["online", "offline", "disabled"] = AUTO  # online if you are logged in
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None  # else deepinv
    entity: str | None = None
    name: str | None = None
    group: str | None = None  # a sweep has one of its own
    artifacts: StrictBool = False  # also log the final model or the images


class Config(Settings):
    """A job's settings, and how it is run and watched."""

    output_dir: Location | None = None  # a new folder under outputs/. An unfinished job resumes
    checkpoint_every: Count = AUTO  # in steps: 100, or rarer to take under 1% of the time
    wandb: WandbOptions = WandbOptions()

    def split(self, mode: str = "python") -> tuple[Tree, Tree]:
        """The given keys of the job itself, and the others."""
        job = self.given(mode)
        return job, {key: job.pop(key) for key in list(job) if key not in Settings.model_fields}
