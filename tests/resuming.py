"""Cut a job off, and read what must be the same once it has been resumed."""

from unittest import mock

from deepinv.runs import checkpoint_manager as keeper
from tests.commands import metrics, summary, train

TIMES = (
    "seconds",
    "latency_ms",
    "teacher_latency_ms",
    "float_latency_ms",
    "onnx_latency_ms",
    "teacher_onnx_latency_ms",
    "world_size",
    "warnings",
)


class Killed(BaseException):
    pass


def cut_off(path, overrides, saves):
    """Save at every point, and die where the save after ``saves`` was due. Says if it finished."""
    save, left = keeper.CheckpointManager._save, iter(range(saves))

    def dying(self):
        if next(left, None) is None:
            raise Killed
        return save(self)

    with (
        mock.patch.multiple(keeper, _LONGEST_UNSAVED=-1, _WORK_PER_SAVE=0),
        mock.patch.object(keeper.CheckpointManager, "_save", dying),
    ):
        try:
            train(path, *overrides)
        except Killed:
            return False
    return True


def files(path):
    return {
        str(one.relative_to(path)): one.read_bytes() for one in path.rglob("*") if one.is_file()
    }


def results(path):
    own = ("checkpoint", "config.yaml", "summary.json", "metrics.jsonl")
    rows = [{k: v for k, v in row.items() if "throughput" not in k} for row in metrics(path)]
    figures = {key: value for key, value in summary(path).items() if key not in TIMES}
    return rows, figures, {k: v for k, v in files(path).items() if not k.startswith(own)}
