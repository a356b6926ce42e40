"""A stream of the images in tar shards, of which each rank reads only its own."""

import hashlib
import math
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError, error_context
from deepinv.execution.context import Context
from deepinv.execution.state import State
from deepinv.images.folders import ImageFolder
from deepinv.images.shards import Sample, read_shard
from deepinv.images.streams import Batch, Decoded, ImageStream, ahead, read_readable
from deepinv.images.unreadable import UnreadableFiles
from deepinv.models.image_model import ImageModel

_FINISHED = -1  # in the place of the number of images taken from a shard
_HEAD_BYTES = 2**20  # of each shard. With its size they tell that it has changed
_TAR_OVERHEAD = 3840  # bytes beside an image and its label, as WebDataset's writer stores them


@dataclass(frozen=True)
class _EncodedImages(ImageFolder):
    """Files that are in memory. ``paths`` only name them."""

    contents: Sequence[bytes] = ()

    def _source(self, index: int) -> BytesIO:
        return _NamelessFile(self.contents[index])


class _NamelessFile(BytesIO):
    def __repr__(self) -> str:
        return "in the shard"  # for Pillow's messages, which would show its address in memory


@dataclass
class _Chunk:
    """This rank's part of a batch, and how far that takes it in each shard that it touches."""

    samples: list[Sample] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    positions: dict[int, int] = field(default_factory=dict)


class ShardStream(ImageStream):
    """The ranks take the shards in turn. If it is ``labelled``, each image needs its class."""

    def __init__(
        self,
        shards: Sequence[Path],
        model: ImageModel,
        batch_size: int,
        unreadable: UnreadableFiles,
        context: Context,
        *,
        labelled: bool,
    ) -> None:
        super().__init__(batch_size, unreadable, context)
        self._shards, self._model, self._labelled = shards, model, labelled
        self._folder = Path(os.path.commonpath([path.absolute().parent for path in shards]))
        self._local_shards = range(context.group.rank, len(shards), context.group.size)
        self._positions = torch.zeros(len(shards), dtype=torch.long)

    def _name_of(self, shard: int) -> str:
        return self._shards[shard].absolute().relative_to(self._folder).as_posix()

    def fingerprint(self) -> list[Tensor]:
        """It changes with the shards' names, sizes and first bytes. Every rank must call this."""
        digests, world = {}, self._context.world
        with world.sync_errors():
            for shard in self._local_shards:
                path = self._shards[shard]
                with error_context(f"cannot read {path}"), path.open("rb") as file:
                    label = os.fsencode(f"{self._name_of(shard)} {path.stat().st_size}")
                    digests[shard] = hashlib.sha256(label + file.read(_HEAD_BYTES)).digest()
        ranks = all_gather_objects(list(digests.items()), world.host_group)
        whole = hashlib.sha256(b"".join(digest for _, digest in sorted(chain(*ranks))))
        return [torch.tensor(list(whole.digest()))]

    def estimated_local_images(self) -> float:
        """From the images at the start of this rank's first shard."""
        paths = [self._shards[shard] for shard in self._local_shards]
        chunk = next(self._chunks(self._positions.tolist()), _Chunk())
        if not chunk.samples:
            return 0.0
        bytes_each = sum(len(sample.content) for sample in chunk.samples) / len(chunk.samples)
        return sum(path.stat().st_size for path in paths) / (bytes_each + _TAR_OVERHEAD)

    def _add(self, sample: Sample, chunk: _Chunk) -> None:
        label, classes = -1, len(self._model.classes)
        if self._labelled:
            text = (sample.label or b"").strip()
            if not (text.isdigit() and int(text) < classes):
                chunk.failures[sample.name] = (
                    f"{self._folder / sample.name} needs a .cls file beside it, with the index of "
                    f"its class, from 0 to {classes - 1}"
                )
                return
            label = int(text)
        chunk.samples.append(sample)
        chunk.labels.append(label)

    def _chunks(self, positions: list[int]) -> Iterator[_Chunk]:
        size, chunk = math.ceil(self._batch_size / self._context.group.size), _Chunk()
        for shard in self._local_shards:
            name, taken = self._name_of(shard), positions[shard]
            if taken == _FINISHED:
                continue
            try:
                samples = islice(read_shard(self._shards[shard]), taken, None)
                for number, sample in enumerate(samples, start=taken + 1):
                    self._add(sample._replace(name=f"{name}/{sample.name}"), chunk)
                    chunk.positions[shard] = number
                    if len(chunk.samples) + len(chunk.failures) >= size:
                        yield chunk
                        chunk = _Chunk()
            except UserError as error:
                chunk.failures[name] = str(error)
            chunk.positions[shard] = _FINISHED
        if chunk.positions:
            yield chunk

    def _decode(self, chunk: _Chunk) -> tuple[Decoded, dict[int, int]]:
        names = [sample.name for sample in chunk.samples]
        files = _EncodedImages(
            paths=[self._folder / name for name in names],
            labels=torch.tensor(chunk.labels, dtype=torch.long),
            size=self._model.input_size,
            framing=self._model.framing,
            contents=[sample.content for sample in chunk.samples],
        )
        decoded = read_readable(files, range(len(names)), names)
        return decoded._replace(failures=chunk.failures | decoded.failures), chunk.positions

    def batches(self, done: int = 0) -> Generator[Batch, None, None]:
        # A rank that has read its shards goes on with empty batches, until all have.
        chunks = chain(self._chunks(self._positions.tolist()), repeat(_Chunk()))
        for local, local_positions in ahead(map(self._decode, chunks)):
            ranks = all_gather_objects(local_positions, self._context.world.host_group)
            if not any(ranks):
                break
            for positions in ranks:
                for shard, position in positions.items():
                    self._positions[shard] = position
            batch, failures = self._gathered(local)
            self._skip(failures)
            if batch.total:
                yield batch
        self.unreadable.check_in_the_end(self.images)

    def state_dict(self) -> State:
        return super().state_dict() | {"positions": self._positions}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._positions = state["positions"].clone()
