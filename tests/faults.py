"""A small student, and a loss term that brings about a fault on one rank."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

STUDENT = ["student=custom", "student.factory=tests.faults:student", "student.pretrained=false"]


def student(width=3):
    layers = [nn.Conv2d(1, width, 4, 4), nn.BatchNorm2d(width), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(49 * width, 10))


class Fault:
    """Worth nothing. Its call number ``at`` has the fault, unless an earlier start had it."""

    def __init__(self, kind, rank, at):
        self.kind, self.rank, self.left = kind, rank, at

    def __call__(self, batch):
        self.left -= 1
        mark = Path(os.environ["HOME"], "fault")
        if not self.left and int(os.environ.get("RANK", 0)) == self.rank and not mark.exists():
            mark.touch()
            if self.kind == "raise":
                raise ValueError("a fault of one rank")
            if self.kind == "memory":
                torch.empty(2**60, dtype=torch.uint8)
            if self.kind == "undefined":
                return batch.logits.sum(1) * torch.nan
            os.kill(os.getpid(), signal.Signals[self.kind])
        return batch.logits.sum(1) * 0


def fault(kind, rank=0, at=8):
    settings = f"weight:1,_target_:tests.faults.Fault,kind:{kind},rank:{rank},at:{at}"
    return f"+synthesis.terms.fault={{{settings}}}"
