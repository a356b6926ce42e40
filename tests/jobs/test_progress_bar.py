"""What a job shows of its steps, on a terminal and in a log."""

from io import StringIO

import pytest

from deepinv.jobs import pipeline
from deepinv.jobs.job import Job
from deepinv.jobs.progress_bar import ProgressBar
from deepinv.jobs.record import JobRecord
from deepinv.jobs.stage import StageResult, State
from tests.commands import cpu_context, request_of


class Terminal(StringIO):
    def isatty(self):
        return True


def shown_by_quantization(stream, recovery_steps):
    """The rounding counts as one more step, which the pipeline adds at the end."""
    settings = request_of("task=quantize", "log_every=1")
    record = JobRecord(settings, cpu_context(), steps=recovery_steps + 1)
    job = Job(record, [ProgressBar(stream)])
    with job.running():
        for _ in range(recovery_steps):
            job.step({}, lambda: {"loss": 0.5}, images=8)
        list(job.iterate("rounding", range(3)))
        pipeline._log_last_row(job, State(), StageResult())
    return stream.getvalue()


@pytest.mark.parametrize(("stream", "phase"), [(StringIO, "rounding: 0/3"), (Terminal, "| 0/3")])
def test_a_quantization_counts_its_layers_and_no_steps(stream, phase):
    text = shown_by_quantization(stream(), recovery_steps=0)
    assert phase in text
    assert "step" not in text and "images/s" not in text


def test_the_rounding_after_a_recovery_gets_no_line_as_a_step():
    lines = shown_by_quantization(StringIO(), recovery_steps=2).splitlines()
    assert [line.split()[1] for line in lines if line.startswith("step")] == ["1/3", "2/3"]
