"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Mapping

from tqdm import tqdm


class Progress:
    def __init__(self, task: str, steps: int, done: int) -> None:
        self._steps = steps
        self._bar = tqdm(
            desc=task, total=steps, initial=done, unit="step", file=sys.stdout, disable=None
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, row: Mapping[str, float]) -> None:
        forms = {"loss": "loss {:.4f}", "accuracy": "accuracy {:.2f}%"}
        text = "  ".join(form.format(row[name]) for name, form in forms.items() if name in row)
        if self._bar.disable:
            speed = f"{row['throughput/images_per_second']:.0f} images/s"
            print(f"step {row['step']}/{self._steps}  {text}  {speed}", flush=True)
        else:
            self._bar.set_postfix_str(text)

    def say(self, text: str) -> None:
        self._bar.write(text)
        sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()
