"""How a command ends when it does not finish: one message, and an exit on every rank."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from deepinv.errors import UserError, is_out_of_memory, memory_hint
from deepinv.privacy import masked
from deepinv.runs.signals import Stopped, is_first_on_machine

if TYPE_CHECKING:
    from deepinv.distributed.launch import World

_BRIEF = 2  # seconds of patience, where the other ranks are unlikely to come to the same end
_FINAL_STATUSES = (2, 3)  # a refusal and a missed threshold, which a restart would only repeat
_PACKAGE = Path(__file__).parents[1]
_exiting = threading.Lock()


class ExitReason(NamedTuple):
    """The exit status and the message for an error.

    ``patience`` is how many seconds the other ranks get to come to the same end.
    """

    status: int
    message: str
    patience: float

    @classmethod
    def of(cls, error: BaseException) -> "ExitReason":
        if isinstance(error, Stopped):
            message = f"{error}. To go on, run the command that was printed at the start"
            return cls(128 + error.number, message, _BRIEF if error.saved is None else 25)
        if is_out_of_memory(error):
            return cls(2, f"error: {_out_of_memory(error)}", _BRIEF)
        if isinstance(error, UserError | OSError):
            return cls(2, f"error: {error}", 10)
        from deepinv.distributed.launch import is_lost_contact  # bad input needs no PyTorch

        if is_lost_contact(error):
            return cls(1, "error: lost contact with another rank", 1)
        return cls(1, "".join(traceback.format_exception(error)).rstrip(), 0)


def _out_of_memory(error: BaseException) -> str:
    """What did not fit, and the setting that helps. Without a hint, no setting is blamed."""
    if (hint := memory_hint(error)) is None:
        frames = traceback.extract_tb(error.__traceback__)
        paths = [Path(frame.filename) for frame in frames]
        ours = [path for path in paths if path.is_relative_to(_PACKAGE)]
        where = f" in {ours[-1].relative_to(_PACKAGE.parent)}" if ours else ""
        return f"out of memory{where}: {' '.join(str(error).split()) or type(error).__name__}"
    cause = f"out of memory for {hint.holding}" if hint.holding else "out of memory"
    if hint.name is None:
        return f"{cause}. No setting makes that smaller, so use a device with more memory"
    is_free = hint.name in ("task.micro_batch", "eval.batch_size")
    return f"{cause}. Lower {hint.name}{'' if is_free else ', in a new output_dir'}"


def status_for_launcher(status: int) -> int:
    """The status with which this process exits, when the job's is ``status``.

    torchrun restarts after any status but 0, and returns 1 for all of them. So a script that
    starts it may name a file in ``DEEPINV_STATUS_FILE``, and read a final status from there.
    """
    path = os.environ.get("DEEPINV_STATUS_FILE")
    if not path or status not in _FINAL_STATUSES:
        return status
    try:
        with Path(path).open("a", encoding="ascii") as file:  # each rank adds a line
            file.write(f"{status}\n")
    except OSError as error:
        print(f"error: cannot write DEEPINV_STATUS_FILE: {error}", file=sys.stderr, flush=True)
        return status
    return 0


def _leave(note: str | None) -> NoReturn:
    """Exit at once: the main thread may be inside a collective that will never end."""
    _exiting.acquire()
    status, message = json.loads(note) if note else (1, "error: lost contact with the launcher")
    if is_first_on_machine():
        print(message, file=sys.stderr, flush=True)
    os._exit(status_for_launcher(status))


@contextmanager
def exit_with_any_rank(world: "World") -> Iterator[None]:
    with nullcontext() if world.abort_store is None else world.abort_store.watched(_leave):
        yield


def end(error: BaseException, world: "World | None") -> int:
    """Show why a job ended, and return its status. If other ranks are still at work, end them."""
    ending = ExitReason.of(error)
    abort_store = world.abort_store if world is not None and world.group.size > 1 else None
    if world is not None and abort_store is not None:
        # Ranks that ended at different points may have left collectives queued on their GPUs.
        is_tidy = ending.patience > _BRIEF or (ending.status != 1 and world.device.type == "cpu")
        if not (abort_store.barrier(ending.patience) and is_tidy):
            note = abort_store.post(
                json.dumps([ending.status, f"rank {world.group.rank}: {ending.message}"])
            )
            # torchrun kills a machine's ranks once one exits, so its first has a moment to speak.
            time.sleep(0 if is_first_on_machine() else 1.5)
            _leave(note)
    elif ending.status == 1:
        if (shown := masked(ending.message)) != ending.message:  # Python's own would show a secret
            sys.excepthook = lambda *_: print(shown, file=sys.stderr)
        raise error
    if is_first_on_machine():
        print(ending.message, file=sys.stderr, flush=True)
    if abort_store is not None:
        abort_store.barrier(ending.patience)
    elif world is not None:
        world.barrier()
    return ending.status
