"""Kill one job with SIGKILL at random moments, and compare its end with an unbroken run's.

    python benchmarks/kill_and_resume.py FOLDER --ranks 2 [--kills 20] [overrides]

It needs Linux, and exits with 1 unless the weights and losses are the same bit for bit.
"""

import argparse
import json
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from benchmarking import command, job, resumed, seconds_per_step
from safetensors import safe_open


def _saved_step(folder: Path) -> int:
    if not (path := folder / "checkpoint" / "state.safetensors").exists():
        return 0
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["state"])["reporter"]["done"]


def _kill(words: list[str], folder: Path, cue: str, seconds: float, mid_save: bool) -> str:
    """Counts ``seconds`` from the line ``cue``. With ``mid_save``, it then waits for a draft."""
    saved, said = _saved_step(folder), ""
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        while f"\n{cue}" not in said and (line := process.stdout.readline()):
            said += line
        time.sleep(seconds)
        # torchrun gives each rank a session of its own, so no process group holds them all.
        family = [launcher := psutil.Process(process.pid), *launcher.children(recursive=True)]
        deadline = time.monotonic() + mid_save
        while time.monotonic() < deadline and not any(folder.glob("checkpoint/*.partial")):
            pass
        for one in family:
            with suppress(psutil.NoSuchProcess):
                one.kill()
        said += process.stdout.read()
    resumed = int([*re.findall(r"Resuming after step (\d+)", said), 0][0])
    if resumed != saved or process.returncode != -signal.SIGKILL:
        sys.exit(f"step {saved} was saved, the job went on from {resumed}: {process.returncode=}")
    return (
        f"from step {saved}, killed {seconds:.2f} s after {cue.strip()!r}"
        + " and while saving" * any(folder.glob("checkpoint/*.partial"))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    settings = ["task.steps=300", "checkpoint_every=5", "log_every=1", *overrides]
    whole, broken = options.folder / "whole", options.folder / "broken"
    draw = random.Random(options.seed)
    runs = [job(whole, *settings, ranks=options.ranks)]
    for left in range(options.kills, 0, -1):
        to_go = seconds_per_step(runs[0]) * (runs[0]["steps"] - _saved_step(broken))
        seconds = draw.uniform(0, 1.5 * to_go / (left + 1))
        words = command(broken, *settings, ranks=options.ranks)
        cue = "step " if left % 5 else "To resume"  # a fifth of the kills come before any step
        print(_kill(words, broken, cue, seconds, mid_save=left % 4 == 0), flush=True)
    runs.append(resumed(broken, *settings, ranks=options.ranks))
    rows = [
        [
            {k: v for k, v in row.items() if not k.startswith("throughput/")}
            for row in run["metrics"]
        ]
        for run in runs
    ]
    weights = [(folder / "student.safetensors").read_bytes() for folder in (whole, broken)]
    same = {"metrics": rows[0] == rows[1], "weights": weights[0] == weights[1]}
    print(f"bit for bit the same: {same}")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()
