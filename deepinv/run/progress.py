"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Mapping

from tqdm import tqdm


class Progress:
    def __init__(self, task: str, steps: int) -> None:
        self._steps = steps
        self._bar = tqdm(desc=task, total=steps, unit="step", file=sys.stdout, disable=None)

    def advance(self) -> None:
        self._bar.update()

    def show(self, row: Mapping[str, float]) -> None:
        text = f"loss {row['loss']:.4f}"
        if "accuracy" in row:
            text += f"  accuracy {row['accuracy']:.2f}%"
        if self._bar.disable:
            speed = f"{row['throughput/images_per_second']:.0f} images/s"
            print(f"step {row['step']}/{self._steps}  {text}  {speed}", flush=True)
        else:
            self._bar.set_postfix_str(text)

    def close(self) -> None:
        self._bar.close()
