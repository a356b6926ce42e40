"""An endless stream of the images that arrive in a folder. Rank 0 deals them out."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from deepinv.distributed.collectives import broadcast_object
from deepinv.execution.context import Context
from deepinv.execution.state import State
from deepinv.images.folders import ImageFolder
from deepinv.images.inbox import Inbox
from deepinv.images.streams import Batch, Decoded, ImageStream, read_readable
from deepinv.images.unreadable import UnreadableFiles
from deepinv.models.image_model import ImageModel


class InboxStream(ImageStream):
    """While nothing arrives it gives a few empty batches a second, so that its user can stop.

    Attributes:
        has_caught_up: Whether no further file was ready when the latest batch was.
        inbox: Only that of rank 0 is used.
    """

    def __init__(
        self,
        folder: Path,
        model: ImageModel,
        batch_size: int,
        unreadable: UnreadableFiles,
        context: Context,
    ) -> None:
        super().__init__(batch_size, unreadable, context)
        self._folder, self._model = folder, model
        self.inbox, self.has_caught_up = Inbox(folder), True

    def _deal(self, *, wait: bool) -> list[str]:
        """The names of the next batch, on every rank."""
        world = self._context.world
        with world.sync_errors():
            names = self.inbox.take(self._batch_size, wait=wait) if world.is_main else None
        return broadcast_object(names, world.host_group)

    def _decode(self, names: list[str]) -> Decoded:
        local_names = names[self._context.group.shard(len(names))]
        files = ImageFolder(
            paths=[self._folder / name for name in local_names],
            labels=torch.full([len(local_names)], -1),
            size=self._model.input_size,
            framing=self._model.framing,
        )
        return read_readable(files, range(len(local_names)), local_names)

    def _settle(self, names: list[str], failures: dict[str, str]) -> None:
        world = self._context.world
        unreadable = self.inbox.settle(names, failures) if world.is_main else {}
        self.unreadable.remove(name for name in names if name not in failures)
        if failures:
            self._skip(broadcast_object(unreadable, world.host_group))

    def batches(self, done: int = 0) -> Generator[Batch, None, None]:
        with ThreadPoolExecutor(1) as thread:
            names: list[str] = []
            coming = thread.submit(self._decode, names)
            while True:
                next_names = self._deal(wait=not names)
                local = coming.result()
                coming = thread.submit(self._decode, next_names)
                batch, failures = self._gathered(local)
                self._settle(names, failures)
                names, self.has_caught_up = next_names, not next_names
                yield batch

    def state_dict(self) -> State:
        """Only rank 0 has the names, and it is the one that writes checkpoints."""
        return super().state_dict() | self.inbox.state_dict()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if self._context.world.is_main:
            self.inbox.load_state_dict(state)
