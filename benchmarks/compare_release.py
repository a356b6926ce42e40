"""A whole job beside an earlier release: time, peak memory, quality, and the share of each phase.

    python benchmarks/compare_release.py FOLDER [--release b864aba] [--rounds 1] [overrides]

The release comes from `git archive`, and runs in this environment. The two take turns, each with
its own defaults. A phase is named by the job's latest line of progress. Run nothing beside it.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
QUALITIES = ("accuracy", "verifier_accuracy", "gap", "diversity")


class Run(NamedTuple):
    phases: dict[str, float]
    peak_bytes: int
    summary: dict[str, Any]


def phase_after(line: str) -> str | None:
    if found := re.match(r"step (\d+)/(\d+) ", line):
        return "after the last step" if found[1] == found[2] else "steps"
    if re.match(r"synthesising \d+ held-out|making \d+ images \(held", line):
        return "held-out images and saving"
    if found := re.match(r"([a-z ]+): \d+/\d+$", line):
        return found[1]
    return None


def timed(source: Path, folder: Path, overrides: list[str]) -> Run:
    command = [sys.executable, "-u", str(source / "train.py"), f"output_dir='{folder}'"]
    phases: dict[str, float] = defaultdict(float)
    phase, since = "start-up", time.perf_counter()
    with subprocess.Popen(
        [*command, "wandb.mode=disabled", *overrides],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(source)},
    ) as job:
        for line in job.stdout or ():
            print(line, end="", file=sys.stderr)
            phases[phase] += (now := time.perf_counter()) - since
            phase, since = phase_after(line) or phase, now
        _, status, usage = os.wait4(job.pid, 0)
    phases[phase] += time.perf_counter() - since
    if status:
        sys.exit(f"the job in {folder} failed")
    return Run(phases, 1024 * usage.ru_maxrss, json.loads((folder / "summary.json").read_text()))


def unpack(release: str, folder: Path) -> Path:
    archive = folder / "release.tar"
    subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, release], check=True)
    shutil.unpack_archive(archive, folder / "release")
    return folder / "release"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", default="b864aba", help="a commit or tag")
    parser.add_argument("--rounds", type=int, default=1, help="each with its own seed")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    if (folder := options.folder.resolve()).exists():
        sys.exit(f"{folder} exists, and a job that resumes cannot be timed")
    folder.mkdir(parents=True)
    sources = {"now": ROOT, "before": unpack(options.release, folder)}
    runs: dict[str, list[Run]] = defaultdict(list)
    for seed in range(options.rounds):
        for name, source in sources.items():
            overrides = [f"seed={seed}", *options.overrides]
            runs[name].append(timed(source, folder / f"{name}-{seed}", overrides))

    seconds = {name: median(sum(k.phases.values()) for k in own) for name, own in runs.items()}
    print("| code | seconds | times faster | peak MB | quality | phases |\n" + "| --- " * 6 + "|")
    for name, own in runs.items():
        known = [key for key in QUALITIES if own[0].summary.get(key) is not None]
        quality = (f"{key} {median(k.summary[key] for k in own):.4g}" for key in known)
        total = sum(own[0].phases.values())
        shares = (f"{key} {one / total:.0%}" for key, one in own[0].phases.items())
        print(
            f"| {name} | {seconds[name]:.0f} | {seconds['before'] / seconds[name]:.2f} | "
            f"{max(k.peak_bytes for k in own) / 1e6:,.0f} | {', '.join(quality)} | "
            f"{', '.join(shares)} |"
        )


if __name__ == "__main__":
    main()
