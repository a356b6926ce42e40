"""What the tasks share that measure a folder of real images."""

from pathlib import Path
from typing import TYPE_CHECKING

from deepinv.errors import UserError, setting
from deepinv.jobs.settings import Settings, Task
from deepinv.options import Location, validated

if TYPE_CHECKING:
    from deepinv.jobs.probes import Probes


class FolderTask(Task):
    """A task whose images are in ``data``, for which ``eval.data`` stands in."""

    data: Location | None = None  # a folder of images. By default eval.data

    def checked(self, request: Settings) -> Settings:
        if self.data is not None or request.eval.data is None:
            return request
        tree = request.given()
        tree["task"]["data"] = tree["eval"].pop("data")
        return validated(Settings, tree)

    def planned(self, outline: Settings, probes: "Probes") -> Settings:
        return outline.with_defaults(task={"data": outline.eval.data})  # the bundled model's

    def unused_keys(self, plan: Settings) -> dict[str, str]:
        return {"eval.data": f"{setting('data')}={self.data}"}

    @property
    def folder(self) -> Path:
        if self.data is None:
            raise UserError(f"task={self.name} needs a folder of images as {setting('data')}")
        return self.data
